"""Finds the weights that a network uses, by running it on operations that only take notes."""

from npgpt.backends.ops import Heads, Linear, Network, Norm, Tensor


class Census:
    def __init__(self) -> None:
        self.used: dict[str, Linear | Norm] = {}

    def embed(self, tokens: Linear, positions: Linear | None = None) -> Tensor:
        return self._note(tokens, positions)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._note(norm)

    def linear(self, x: Tensor, weight: Linear, **fused: object) -> Tensor:
        return self._note(weight)

    def attention(self, qkv: Tensor, heads: Heads) -> Tensor:
        return qkv

    def _note(self, *weights: Linear | Norm | None) -> Tensor:
        self.used.update({weight.key: weight for weight in weights if weight})
        return None


def weights_used(network: Network, layers: range | None = None) -> list[Linear | Norm]:
    """The weights of these blocks, with the embedding's and the head's at the model's ends, in order of first use."""
    census, count = Census(), network.geometry.layers
    if layers is None:
        layers = range(count)
    if layers.start == 0:
        network.embed(census)
    for index in layers:
        network.block(census, None, index)
    if layers.stop == count:
        network.head(census, None)
    return list(census.used.values())
