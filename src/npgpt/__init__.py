"""Fast CPU inference for GPT-family models."""
