"""Measures a loaded model's speed."""
