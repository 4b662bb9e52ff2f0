"""Speculative decoding: guesses at a sequence's next tokens, which the same step checks.

A guess is kept only if it is the very token that the sampler draws there, so no draft can change an output. This
package decides only what to guess, and how far: it adds a guess while its chance of being kept is worth a row's cost.
"""
