"""Text to token ids and back, chat templates, and constraints on what is generated."""
