"""Containers, as lazy named tensors: safetensors, torch, GGUF, mixlab and INT4 maps, in a folder or on the Hub."""
