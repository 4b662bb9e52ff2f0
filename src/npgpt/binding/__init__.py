"""Binds an architecture to a checkpoint: matches their tensors, checks that they fit, and reads or maps the weights."""
