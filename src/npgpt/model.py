"""`load`, and the model that it gives."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self, Unpack

import numpy as np

from npgpt.backends import BACKENDS, create_backend
from npgpt.backends.step import Backend, page_bytes
from npgpt.binding.spec import ModelSpec, open_spec
from npgpt.engine import scoring
from npgpt.engine.engine import Engine
from npgpt.engine.pages import count_pages, parse_size
from npgpt.engine.prompts import Messages, Prompt, Prompter
from npgpt.engine.request import Options, Request
from npgpt.engine.results import Generation
from npgpt.engine.stream import Stream
from npgpt.errors import NpgptError
from npgpt.loading.load import load_weights
from npgpt.system.checks import check_choice, check_int, short_repr
from npgpt.system.host import default_threads
from npgpt.text.tokenizer import Tokenizer, load_tokenizer
from npgpt.weights.projection import Weights

if TYPE_CHECKING:
    from npgpt.engine.aio import AsyncStream

MAX_THREADS = 256


@dataclass(frozen=True)
class ModelInfo:
    name: str  # as given to `load`
    family: str  # the config's model_type
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context_length: int
    precision: str
    commit: str | None  # on the Hub


def load(
    model: str | os.PathLike[str],
    *,
    quant: Literal["int8", "int4"] | None = None,
    revision: str | None = None,
    threads: int | None = None,
    backend: Literal["native", "numpy"] = "native",
    kv_memory: int | str | None = None,
    nibble_order: str | None = None,
    progress: bool = False,
) -> "Model":
    """Load a text model from a Hub id, a folder or one checkpoint file."""
    threads = check_load_keywords(quant, threads, backend, kv_memory)
    spec = open_spec(model, revision, nibble_order)
    source, architecture = spec
    if source.config["model_type"] == "xtts":
        raise NpgptError(f"{source.name} is a speech model: use `npgpt speak`, or npgpt.load_speech()")
    dims = architecture.dims
    tokenizer = _load_tokenizer_beside(source.small_files())
    weights = load_weights(spec, quant, threads=threads, progress=progress)
    page_size = page_bytes(dims, dims.layers, weights.quantised)
    pages = count_pages(dims, page_size, kv_memory)
    runner = create_backend(backend, architecture, weights, pages=pages, threads=threads, progress=progress)
    try:
        return Model(
            spec,
            runner,
            pages=pages,
            page_size=page_size,
            precision=weights.precision,
            tokenizer=tokenizer(),
            weights=weights,
        )
    except BaseException:
        runner.close()
        raise


def check_load_keywords(quant: str | None, threads: int | None, backend: str, kv_memory: int | str | None) -> int:
    """Refuse a bad keyword before anything is downloaded. Returns the number of threads to use."""
    check_choice("quant", quant, (None, "int8", "int4"))
    check_choice("backend", backend, BACKENDS)
    if kv_memory is not None:
        parse_size(kv_memory)
    return default_threads() if threads is None else check_int("threads", threads, 1, MAX_THREADS)


def _load_tokenizer_beside(files: Mapping[str, bytes]) -> Callable[[], Tokenizer | None]:
    """Start on another thread, and give a function that waits for it. If this fails, `Model` tries again and raises."""
    loaded: list[Tokenizer | None] = [None]

    def work() -> None:
        with suppress(NpgptError):
            loaded[0] = load_tokenizer(files)

    def result() -> Tokenizer | None:
        if thread.is_alive():
            thread.join()
        return loaded[0]

    thread = threading.Thread(target=work, name="npgpt-tokenizer")
    with suppress(RuntimeError):  # the system allows no more threads
        thread.start()
    return result


class Model:
    """A text model, from `load`. Any number of threads and tasks may use it: their requests share its steps."""

    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        *,
        pages: int,
        page_size: int,
        precision: str,
        tokenizer: Tokenizer | None = None,
        weights: Weights | None = None,
    ) -> None:
        source, dims = spec.source, spec.architecture.dims
        files = source.small_files()
        self.tokenizer = tokenizer or load_tokenizer(files)
        self.info = ModelInfo(
            name=source.name,
            family=source.config["model_type"],
            layers=dims.layers,
            width=dims.width,
            heads=dims.heads,
            kv_heads=dims.kv_heads,
            head_size=dims.head_size,
            vocab=dims.vocab,
            context_length=dims.context,
            precision=precision,
            commit=source.commit,
        )
        self._spec, self._backend, self._weights = spec, backend, weights
        self._prompter = Prompter(files, self.tokenizer, dims)
        self._engine = Engine(backend, dims, pages, page_size=page_size)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue a text, or a list of token ids."""
        return self._engine.run([self._prompter.request(prompt, options)])[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Generation]:
        """What `generate` gives for each prompt, with the same seed too. All are checked before any runs."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise NpgptError(f"generate_batch takes a list of prompts, not {short_repr(prompts)}")
        return self._engine.run([self._request(prompt, **options) for prompt in prompts])

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """`generate`, a token at a time. Closing the stream, or dropping it, cancels the request."""
        return self._engine.stream(self._prompter.request(prompt, options))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Generation:
        """Answer a list of {"role": ..., "content": ...}, through the model's chat template."""
        return self._engine.run([self._prompter.chat_request(messages, options)])[0]

    def stream_chat(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        """`chat`, a token at a time."""
        return self._engine.stream(self._prompter.chat_request(messages, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """`generate`, without blocking the event loop. Cancelling the task cancels the request."""
        import asyncio

        return await self._engine.arun(await asyncio.to_thread(self._prompter.request, prompt, options))

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> "AsyncStream":
        """`stream`, for `async for`."""
        return self._engine.astream(self._prompter.request(prompt, options))

    def logits(self, ids: Prompt) -> np.ndarray:
        """float32 [tokens, vocab]: row i predicts token i + 1."""
        return scoring.logits(self._engine, self._prompter.ids(ids))

    def score(self, text: Prompt, context: Prompt | None = None) -> np.ndarray:
        """float32 log p of each token after the first; with a `context` to follow, of every token."""
        return scoring.score(self._engine, *self._scored_ids(text, context))

    def hidden_states(self, text: Prompt) -> np.ndarray:
        """float32 [layers + 1, tokens, width], as transformers gives them: the last is after the final norm."""
        return scoring.hidden_states(self._engine, self._prompter.ids(text))

    def close(self) -> None:
        """Free the threads and the memory. Requests that are under way end with an NpgptError."""
        self._engine.close()
        self._weights = None
        self.__dict__.pop("_backend", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<npgpt.Model {self.info.name!r}: {self.info.family}, {self.info.precision}>"

    def __reduce__(self) -> str:
        raise NpgptError("a model can't be pickled or copied: call npgpt.load in each process, or fork after loading")

    def _request(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        return self._engine.check(self._prompter.request(prompt, options))

    def _chat_request(self, messages: Messages, **options: Unpack[Options]) -> Request:
        return self._engine.check(self._prompter.chat_request(messages, options))

    def _scored_ids(self, text: Prompt, context: Prompt | None) -> tuple[Sequence[int], int]:
        """The whole sequence, and how many of its first tokens are given and not scored."""
        if context is None:
            return self._prompter.ids(text), 1
        given, scored = self._prompter.ids(context), self._prompter.encode(text, add_special_tokens=False)
        self._engine.limits.room(len(given) + len(scored))  # before they are copied
        return [*given, *scored], len(given)
