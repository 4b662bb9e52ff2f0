"""Runs a model layer by layer to quantise it well."""

from npgpt.formats.weights import Weights
from npgpt.loading.blueprint import Blueprint
from npgpt.loading.published import Published


def load_weights(
    blueprint: Blueprint, quant: str | None, *, layers: range | None = None, progress: bool = False
) -> Weights:
    return Published(blueprint, progress).load(layers)
