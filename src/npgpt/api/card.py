"""What clients may learn of a model, whether or not it is loaded."""

from dataclasses import dataclass
from typing import Literal

Capability = Literal["completion", "tools", "thinking", "insert", "embedding", "rerank", "speech"]


@dataclass(frozen=True)
class Card:
    name: str
    capabilities: tuple[Capability, ...] = ()  # "tools" is for every model that has a chat template
    family: str = ""
    format: str = ""  # of its files
    precision: str = ""
    parameters: int = 0
    width: int = 0
    context: int = 0  # the tokens of the longest sequence
    weight_bytes: int = 0
    modified: float = 0  # seconds since 1970
    parent: str = ""  # of an adapter, the model that it is applied to
    expires: float = 0  # when it will be unloaded, perhaps never; 0 if it isn't loaded
