"""Measures a loaded model: its perplexity and its speed."""
