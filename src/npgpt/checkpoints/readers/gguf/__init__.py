"""GGUF files, presented as transformers would have saved the model."""
