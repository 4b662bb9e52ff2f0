"""Quantises a model to int8 or INT4, layer by layer. A load that quantises nothing never imports this package."""
