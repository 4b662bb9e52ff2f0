"""A backend that holds the engine to the step contract. Its logits are a hash of what it reads back from the cache."""

import itertools
import json
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from npgpt.backends.cache_layout import PAGE, RECURRENT, CacheGroup, CacheLayout
from npgpt.backends.ops import ModelDims
from npgpt.backends.step import MAX_PROVISIONAL, MAX_ROWS, Output
from npgpt.engine.cache.coordinator import Prefixes
from npgpt.engine.engine import Engine
from npgpt.engine.request import Request, Sampling
from npgpt.engine.scheduler import MAX_OUTPUTS

GOLDEN = json.loads((Path(__file__).parent / "golden.json").read_text())  # from scripts/goldens/make_engine_golden.py
DIMS = ModelDims(layers=1, width=4, heads=1, kv_heads=1, head_size=4, vocab=50, context=1024)
LOGITS = np.random.default_rng(0).normal(size=(997, DIMS.vocab)).astype(np.float32)


class ToyBackend:
    def __init__(self, pages, page_bytes, logits=LOGITS, window=None, kind="full", beside=(), hybrid=False):
        """The budget is for `pages` of each group. With a `window`, its group takes three quarters of the bytes.

        A `hybrid` also has a state, of twice those bytes, and room for two. A page of it holds a checksum of the tokens
        so far, and then the provisional tokens, up to a -1.
        """
        groups = [CacheGroup(kind, 0, page_bytes)]
        if window:
            groups = [CacheGroup(kind, 0, page_bytes // 4), CacheGroup("sliding", window, page_bytes * 3 // 4)]
        self.hybrid, self.attention = hybrid, len(groups)
        groups += [CacheGroup(RECURRENT, 0, 2 * page_bytes)] * hybrid
        self.budget = sum(each.page_bytes * (2 if each.kind == RECURRENT else pages) for each in (*groups, *beside))
        self.groups = CacheLayout(None, tuple(groups), {}, {}).within(self.budget, DIMS.context, beside).groups
        self._logits = logits
        self.caches = [np.zeros((group.pages, PAGE), np.int64) for group in self.groups]
        self.committed = [set() for _ in groups]
        self.steps = []  # of each span: slot, position, tokens
        self.before_step = lambda pause: None
        self.closed = False

    def step(self, spans, pause=None):
        assert not self.closed
        assert sum(len(span.inputs) for span in spans) <= MAX_ROWS
        assert sum(span.wanted for span in spans) <= MAX_OUTPUTS
        assert len({span.state.target for span in spans if span.state}) == len(spans) * self.hybrid
        for span in spans if self.hybrid else ():  # as an abandoned step may leave it
            self.caches[-1][span.state.target] = -1
        self.before_step(pause)
        self.steps.append([(span.slot, span.position, len(span.inputs)) for span in spans])
        hashes = []
        for span in spans:
            end = span.slot + len(span.inputs)
            assert 0 <= span.wanted <= len(span.inputs) > 0 and end <= DIMS.context
            entries = np.sum(span.inputs, axis=1) if isinstance(span.inputs, np.ndarray) else span.inputs
            slots, seen = np.arange(span.slot, end), []
            for cache, committed, table in zip(
                self.caches, self.committed, span.tables[: self.attention], strict=False
            ):
                pages = np.array(table)
                cache[pages[slots // PAGE], slots % PAGE] = entries
                committed.update(pages[slots // PAGE].tolist())
                seen.append(cache[pages].reshape(-1)[:end])
            if self.hybrid:
                self._recur(span, seen[0])
            window = self.groups[self.attention - 1].window
            visible = max(0, span.slot + 1 - window) if window else 0
            assert (seen[-1][visible:] == seen[0][visible:]).all()
            assert self.committed_bytes <= self.budget
            hashes += [zlib.crc32(seen[0][: slot + 1]) % len(LOGITS) for slot in range(end - span.wanted, end)]
        return Output(self._logits[hashes, : DIMS.width], self._logits[hashes])

    def _recur(self, span, entries):
        source, target, replayed, provisional = span.state
        states, settled = self.caches[-1], len(entries) - provisional
        assert source != target and 0 <= provisional <= min(MAX_PROVISIONAL, replayed + len(span.inputs))
        if span.slot:
            assert 0 <= replayed <= MAX_PROVISIONAL
            assert zlib.crc32(states[source, 1 : 1 + replayed], states[source, 0]) == zlib.crc32(entries[: span.slot])
        states[target, : 1 + provisional] = zlib.crc32(entries[:settled]), *entries[settled:]
        self.committed[-1].add(target)

    @property
    def committed_bytes(self):
        return sum(group.page_bytes * len(pages) for group, pages in zip(self.groups, self.committed, strict=True))

    def read_pages(self, pages):
        return [b"" if page is None else cache[page].tobytes() for cache, page in zip(self.caches, pages, strict=True)]

    def write_pages(self, pages, parts):
        for cache, committed, page, part in zip(self.caches, self.committed, pages, parts, strict=True):
            if page is not None:
                cache[page] = np.frombuffer(part, np.int64)
                committed.add(page)

    def release(self, group, pages):
        self.caches[group][list(pages)] = -1
        self.committed[group] -= set(pages)

    def close(self):
        self.closed = True


def toy_engine(
    pages=256,
    page_bytes=1 << 20,
    speculator=None,
    window=None,
    draft=None,
    memory=None,
    store=None,
    hybrid=False,
    **dims,
):
    backend = ToyBackend(pages, page_bytes, window=window, beside=draft.groups if draft else (), hybrid=hybrid)
    return Engine(
        backend, replace(DIMS, **dims), speculator=speculator, draft=draft, prefixes=Prefixes(memory, store)
    ), backend


def is_idle(engine):
    stats = engine.stats()
    return not (stats.running or stats.waiting or stats.pages_used)


def toy_request(length, max_tokens=8, seed=0, **fields):
    """Prompts with the same seed start the same way."""
    prompt = np.random.default_rng(seed).integers(DIMS.vocab, size=DIMS.context)[:length].tolist()
    return Request(prompt, max_tokens, Sampling(seed=seed, repetition_penalty=1.2), logprobs=1, **fields)


def alone(request):
    return toy_engine()[0].run([request])[0]


def check_ctrl_c(new_engine, other, interrupted, stride=1):
    """Python delivers a signal as a function starts or a builtin returns. Try such places; return their number."""
    expected = [alone(other), alone(interrupted)]
    for place in itertools.count(0, stride):
        engine = new_engine()
        stream, events = engine.stream(other), itertools.count()

        def interrupt(frame, event, _, events=events, place=place):
            if event in ("call", "c_return") and "npgpt" in frame.f_globals["__name__"] and next(events) == place:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            engine.run([interrupted])
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(events) <= place:
            break
        list(stream)
        assert [stream.result(), *engine.run([interrupted])] == expected, place
        assert is_idle(engine), place
    return place


def check_any_load(engine, draw, lone, longest=350):
    """Submit requests that share parts of their prompts, or go on from earlier replies, and cancel some."""
    kept, texts = [], [toy_request(longest, seed=seed).prompt for seed in range(2)]
    for _ in range(draw.randint(3, 12)):
        request = toy_request(1, draw.randint(0, 50), cache_salt=draw.choice("ab"), client=draw.choice("xy"))
        prompt, fork = draw.choice(texts)[: draw.randint(1, longest)], draw.randint(1, longest)
        request = replace(request, prompt=[*prompt[:fork], *prompt[fork:][::-1]])
        if kept and draw.random() < 0.3:
            stream, request = draw.choice(kept)
            request = replace(request, prompt=[*request.prompt, *stream.result().tokens, 3][:longest])
        stream = engine.stream(request)
        list(itertools.islice(stream, draw.choice([0, 0, 3, 99])))
        stream.close() if draw.random() < 0.2 else kept.append((stream, request))
    for stream, request in kept:
        list(stream)
        assert stream.result() == lone(request)
    assert is_idle(engine)
    assert engine.run([toy_request(longest, 1, cache_salt=str(draw.random()))])[0].cached_tokens == 0
