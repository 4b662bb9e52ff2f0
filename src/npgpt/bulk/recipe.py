"""What a model is loaded from, in a form that can be sent to another process."""

import os
from dataclasses import asdict, dataclass, replace
from typing import Self

from npgpt.binding.spec import ModelSpec, open_spec
from npgpt.bulk.state import small_files_digest
from npgpt.checkpoints.source import Source
from npgpt.errors import NpgptError
from npgpt.model import Model, check_load_keywords, load


@dataclass(frozen=True)
class Recipe:
    """The arguments of `load`. Making one checks them."""

    model: str | os.PathLike[str]
    quant: str | None = None
    revision: str | None = None
    threads: int | None = None
    backend: str = "native"
    kv_memory: int | str | None = None
    nibble_order: str | None = None
    progress: bool = False
    digest: str | None = None  # of the small files, once pinned

    def __post_init__(self) -> None:
        check_load_keywords(self.quant, self.threads, self.backend, self.kv_memory)

    def pinned(self, source: Source) -> Self:
        """The same model from any working directory, and whatever is pushed to the Hub meanwhile."""
        pinned = replace(self, revision=source.commit, digest=small_files_digest(source))
        return pinned if source.commit else replace(pinned, model=os.path.abspath(os.path.expanduser(self.model)))

    def spec(self) -> ModelSpec:
        spec = open_spec(self.model, self.revision, self.nibble_order)
        if spec.source.config["model_type"] == "xtts":
            raise NpgptError(f"{self.model} is a speech model: use `npgpt speak`")
        self._check(spec.source)
        return spec

    def load(self) -> Model:
        model = load(**{name: value for name, value in asdict(self).items() if name != "digest"})
        self._check(model._spec.source)
        return model

    def _check(self, source: Source) -> None:
        if self.digest not in (None, small_files_digest(source)):
            raise NpgptError(f"the config or the tokenizer of {self.model} is not the one that the job began with")
