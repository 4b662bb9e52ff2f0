"""`load`, and the model that it gives."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, isfunction, signature
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, get_args

import numpy as np
from numpy.typing import ArrayLike

from npgpt.backends.native.backend import NativeBackend
from npgpt.engine.request import Generation, Options, Sampling
from npgpt.engine.streams import Stream
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.loading.load import Runtime, load_text_model
from npgpt.loading.options import LoadKeywords, LoadOptions, with_signature
from npgpt.system.checks import short_repr
from npgpt.tasks import beam, scoring
from npgpt.tasks.perplexity import Perplexity, Windows, measure
from npgpt.tasks.pooling import Pooled, Pooling
from npgpt.tasks.prompts import DEFAULT_MAX_TOKENS, BeamOptions, Messages, Prompt, ReadOptions, check_keywords
from npgpt.text.tools import check_tools

if TYPE_CHECKING:
    from npgpt.engine.aio import AsyncStream

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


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
    threads: int | None  # these two are None on the NumPy backend, and for a pipeline
    kernel_set: str | None
    kv_memory: int  # the KV cache's budget, in bytes


@with_signature(LoadKeywords)
def load(keywords: LoadKeywords) -> "Model":
    """Load a text model from a Hub id, a folder or one checkpoint file, with a PEFT `adapter` if one is given."""
    return Model(load_text_model(LoadOptions.of(keywords)))


class Model:
    """A text model, from `load`. Any number of threads and tasks may use it: their requests share its steps."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime  # for npgpt's own packages: it is not public
        self._engine, self._prompter = runtime.engine, runtime.prompter
        self.tokenizer = runtime.prompter.tokenizer
        spec, dims = runtime.spec, runtime.spec.architecture.dims
        backend = runtime.engine.backend
        team = backend.team if isinstance(backend, NativeBackend) else None
        self.info = ModelInfo(
            name=spec.name,
            family=spec.config["model_type"],
            layers=dims.layers,
            width=dims.width,
            heads=dims.heads,
            kv_heads=dims.kv_heads,
            head_size=dims.head_size,
            vocab=dims.vocab,
            context_length=dims.context,
            precision=backend.precision,
            commit=spec.commit,
            threads=team.threads if team else None,
            kernel_set=team.kernel_set.name if team else None,
            kv_memory=backend.budget,
        )

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue a text, or a list of token ids."""
        return self._engine.run([self._prompter.request(prompt, options)])[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Generation]:
        """What `generate` gives for each prompt, with the same seed too. All are checked before any runs."""
        return self._engine.run(list(self._prompter.requests(_listed("generate_batch", prompts), options)))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """`generate`, a token at a time. Closing the stream, or dropping it, cancels the request."""
        return self._engine.stream(self._prompter.request(prompt, options))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Generation:
        """Answer a list of {"role": ..., "content": ...}, through the model's chat template."""
        return self._engine.run([self._prompter.chat_request(messages, options)])[0]

    def chat_batch(self, conversations: Iterable[Messages], **options: Unpack[Options]) -> list[Generation]:
        """What `chat` gives for each list of messages. All are checked before any runs."""
        chats = _listed("chat_batch", conversations, "conversations")
        return self._engine.run(list(self._prompter.chat_requests(chats, options)))

    def stream_chat(self, messages: Messages, **options: Unpack[Options]) -> Stream:
        """`chat`, a token at a time."""
        return self._engine.stream(self._prompter.chat_request(messages, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """`generate`, without blocking the event loop. Cancelling the task cancels the request."""
        import asyncio

        return await self._engine.astream(await asyncio.to_thread(self._prompter.request, prompt, options)).finish()

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> "AsyncStream":
        """`stream`, for `async for`."""
        return self._engine.astream(self._prompter.request(prompt, options))

    async def achat(self, messages: Messages, **options: Unpack[Options]) -> Generation:
        """`chat`, as `agenerate` is `generate`."""
        import asyncio

        request = await asyncio.to_thread(self._prompter.chat_request, messages, options)
        return await self._engine.astream(request).finish()

    def astream_chat(self, messages: Messages, **options: Unpack[Options]) -> "AsyncStream":
        """`stream_chat`, for `async for`."""
        return self._engine.astream(self._prompter.chat_request(messages, options))

    def apply_chat_template(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        template_options: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt that `chat` makes of these messages, as text."""
        return self._prompter.chat_template.prompt(messages, check_tools(tools, None), template_options).text

    def beam_search(
        self,
        prompt: Prompt,
        beams: int = 4,
        max_tokens: int = 32,
        length_penalty: float = 1.0,
        **options: Unpack[BeamOptions],
    ) -> list[Generation]:
        """The likeliest `beams` continuations that a beam search finds, best first, as in transformers."""
        check_keywords(options, BeamOptions)
        request = self._prompter.request(prompt, {**options, "max_tokens": max_tokens})
        return beam.beam_search(self._engine, request, beams, length_penalty)

    def logits(self, ids: Prompt, **options: Unpack[ReadOptions]) -> np.ndarray:
        """float32 [tokens, vocab]: row i predicts token i + 1."""
        return scoring.logits(self._engine, self._prompter.ids(ids), base=self._prompter.reading(options))

    def score(self, text: Prompt, context: Prompt | None = None, **options: Unpack[ReadOptions]) -> np.ndarray:
        """float32 log p of each token after the first; with a `context` to follow, of every token."""
        return scoring.score(self._engine, *self._prompter.scored_ids(text, context), self._prompter.reading(options))

    def choose(self, context: Prompt, options: Iterable[Prompt], **keywords: Unpack[ReadOptions]) -> np.ndarray:
        """float32 [options], summing to 1: how likely each is to follow the context, if one of them does."""
        given = self._prompter.ids(context)
        if not (ids := [self._prompter.option_ids(each, given) for each in _listed("choose", options, "options")]):
            raise InvalidRequest("choose needs at least one option")
        return scoring.choose(self._engine, given, ids, self._prompter.reading(keywords))

    def hidden_states(self, text: Prompt, **options: Unpack[ReadOptions]) -> np.ndarray:
        """float32 [layers + 1, tokens, width], as transformers gives them: the last is after the final norm."""
        return scoring.hidden_states(self._engine, self._prompter.ids(text), self._prompter.reading(options))

    def attentions(self, ids: Prompt, **options: Unpack[ReadOptions]) -> np.ndarray:
        """float32 [attention layers, heads, tokens, tokens]: row i has the weights that token i gives to each."""
        from npgpt.loading.probes import attentions

        return attentions(self.runtime, self._prompter.ids(ids), self._prompter.reading(options))

    def unembed(self, hidden: ArrayLike) -> np.ndarray:
        """float32 [..., vocab]: the final norm and the head, on rows [..., width] of the residual stream."""
        from npgpt.loading.probes import unembed

        return unembed(self.runtime, hidden)

    def perplexity(self, text: Prompt, context: int | None = None, stride: int | None = None) -> Perplexity:
        """How well the model predicts a text, in windows of `context` tokens that start `stride` apart."""
        ids = self._prompter.encode(text, any_length=True)
        start = self.tokenizer.prepended if self.tokenizer else ()
        return measure(self._engine, ids, Windows.checked(self.info.context_length, context, stride, start))

    def embed(
        self,
        texts: Iterable[Prompt],
        pooling: Pooling | None = None,
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> np.ndarray:
        """float32 [texts, dimensions]: a vector of length 1 for each text. By default, as the model's files say."""
        pooler = self.runtime.pooler
        size = pooler.embedding_size(pooling, dimensions)
        texts = _listed("embed", texts)
        jobs = pooler.embeddings(texts, pooling, truncate, dimensions=dimensions, prompt_name=prompt_name)
        return self._vectors(list(jobs), size)

    def classify(self, texts: Iterable[Prompt | tuple[str, str]], *, truncate: bool = False) -> np.ndarray:
        """float32 [texts, labels]: a classifier's logits, for texts or for pairs of them."""
        pooler = self.runtime.pooler
        labels = pooler.labels
        return self._vectors([pooler.classification(text, truncate) for text in _listed("classify", texts)], labels)

    def rerank(self, query: str, documents: Iterable[str]) -> np.ndarray:
        """float32 [documents]: a cross-encoder's raw logits. The most relevant document has the highest."""
        return self._vectors(self.runtime.pooler.reranking(query, _listed("rerank", documents, "documents")), 1)[:, 0]

    def _vectors(self, jobs: list[Pooled], size: int) -> np.ndarray:
        if cut := [index for index, job in enumerate(jobs) if job.request.truncated_tokens]:
            message = "%d of %d texts were cut to their first %d tokens; the first of them is at index %d"
            logger.warning(message, len(cut), len(jobs), len(jobs[cut[0]].request.prompt), cut[0])
        self._engine.run([job.request for job in jobs])
        return np.array([job.vector() for job in jobs], np.float32).reshape(len(jobs), size)

    def close(self) -> None:
        """Free the threads and the memory. Requests that are under way end with an NpgptError."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<npgpt.Model {self.info.name!r}: {self.info.family}, {self.info.precision}>"

    def __reduce__(self) -> str:
        raise NpgptError("a model can't be pickled or copied: call npgpt.load in each process, or fork after loading")


def _listed(method: str, items: Iterable[Item], noun: str = "prompts") -> Iterable[Item]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable) or getattr(items, "ndim", 1) == 0:
        raise InvalidRequest(f"{method} takes a list of {noun}, not {short_repr(items)}")
    return items


def _spell_out_keywords(method: Callable[..., object]) -> None:
    """Put each keyword of `**options` in a method's signature, for `help` and for editors that don't read types."""
    *parameters, options = (plain := signature(method)).parameters.values()
    if options.kind is Parameter.VAR_KEYWORD:
        defaults = vars(Sampling()) | ({} if "chat" in method.__name__ else {"max_tokens": DEFAULT_MAX_TOKENS})
        for name, kind in get_args(options.annotation)[0].__annotations__.items():
            default = defaults.get(name, False if kind is bool else None)
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
        vars(method)["__signature__"] = plain.replace(parameters=parameters)


for _method in filter(isfunction, vars(Model).values()):
    _spell_out_keywords(_method)
