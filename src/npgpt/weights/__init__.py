"""Weights in memory: their formats, and how matrices are packed."""
