"""From `load`'s arguments to a running engine."""
