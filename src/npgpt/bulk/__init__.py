"""Resumable jobs over the rows of a JSON Lines file."""
