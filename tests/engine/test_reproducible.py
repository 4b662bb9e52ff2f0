"""On the native backend, a request's logits are the same bits however it is run."""

import random
from dataclasses import replace

import numpy as np
import pytest

import npgpt
from npgpt.engine import policy
from npgpt.engine.request import PromptReader, Request
from npgpt.tasks import scoring
from tests.engine.toy import check_any_load
from tests.support.drafts import draft_eagerly
from tests.support.tiny import TINY, backend_of, edit_config, page_bytes, stats_of

PRECISIONS = [
    ("gpt2_scaled_by_depth", None, "float32"),
    ("gpt2", None, "float16"),
    ("llama", None, "bfloat16"),
    ("gpt_neox", "int8", "int8"),
    ("gpt2", "int4", "int4"),
    ("llama", "int4", "int4"),
    ("gpt_neo", None, "float16"),  # a sliding window
    ("falcon_rw", "int8", "int8"),  # ALiBi
    ("gemma3", "int4", "int4"),  # normed heads
    ("qwen3_moe", "int4", "int4"),  # experts
    ("gpt_oss_mxfp4", "int4", "int4"),  # and another program's codes
    ("gpt_neox", "int4", "int4", "int8"),  # the KV cache's format comes last
    ("llama", None, "bfloat16", "int8"),
]
IDS = np.random.default_rng(0).integers(300, size=170).tolist()
SAMPLED = {"max_tokens": 20, "seed": 5, "logprobs": 3, "ignore_eos": True}


@pytest.fixture(scope="module", params=PRECISIONS, ids=lambda case: "-".join([case[0], *case[2:]]))
def load(request):
    name, quant, precision, kv_cache, *_ = *request.param, None

    def load(**keywords):
        model = npgpt.load(TINY / name, quant=quant, kv_cache=kv_cache, **{"threads": 1} | keywords)
        assert model.info.precision == precision
        return model

    return load


@pytest.fixture(scope="module")
def expected(load):
    return load().logits(IDS).tobytes()


@pytest.mark.parametrize("threads", [2, 5])
def test_any_thread_count(load, expected, threads):
    assert load(threads=threads).logits(IDS).tobytes() == expected


@pytest.mark.parametrize("rows", [1, 3, 17, 33])
def test_any_chunking(load, expected, rows, monkeypatch):
    monkeypatch.setattr(policy, "MAX_ROWS", rows)
    assert load().logits(IDS).tobytes() == expected


def test_beside_other_sequences_on_used_pages(load, expected):
    model, rows = load(threads=2), []
    model.generate_batch([[9] * 150, IDS[::-1]], max_tokens=3)
    others = [model.stream(IDS[n : 2 * n], max_tokens=30, ignore_eos=True) for n in (1, 7, 20, 33, 70)]
    next(others[0])
    request = Request(IDS, 0, reader=PromptReader(lambda _, output: rows.append(output.logits.copy())))
    model.runtime.engine.run([replace(request, prompt=IDS[:5], reader=None, max_tokens=9), request])
    assert np.concatenate(rows).tobytes() == expected


def test_after_a_cached_prefix(load, expected):
    model = load()
    model.generate(IDS[:140], max_tokens=1)  # in one step of 140 rows
    tail = scoring.logits(model.runtime.engine, IDS, 130, reuse=True)
    assert model.runtime.engine.stats().cached_tokens == 130
    assert expected.endswith(tail.tobytes())


def test_samples_and_logprobs_alone_in_a_batch_and_under_pressure(load):
    prompts = [IDS[:length] for length in (1, 7, 31, 32, 100, 170)] + [IDS[n : n + 25] for n in range(1, 11)]
    lone = [load().generate(prompt, **SAMPLED) for prompt in prompts[:6]]
    model = load(threads=3)
    together = model.generate_batch(prompts, **SAMPLED)
    assert together[:6] == lone
    cramped = load(kv_memory=6 * page_bytes(model))
    assert cramped.generate_batch(prompts, **SAMPLED) == together
    scores = model.score(lone[4].tokens, context=prompts[4])
    assert scores.tolist() == np.float32([entry.logprob for entry in lone[4].logprobs]).tolist()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text", "lfm3"])  # a last layer that is recurrent; a window too
def test_any_load_with_eviction_preemption_salts_drafts_and_the_disk(tiny_copy, name, seed, monkeypatch):
    draft_eagerly(monkeypatch)
    folder, draw = edit_config(tiny_copy(name), max_position_embeddings=512), random.Random(seed)
    with npgpt.load(folder, threads=1, speculate=False, prefix_memory=0) as plain:
        needs = sum(group.page_bytes * group.most_pages(400) for group in backend_of(plain).groups)
        keywords = {
            "kv_memory": needs * draw.choice([2, 3]),
            "prefix_memory": [None, 0, needs // 2, None][seed],
            "prefix_dir": folder.parent / "kept" if seed else None,
            "draft": folder if seed % 2 else None,
        }
        with npgpt.load(folder, threads=1, **keywords) as model:
            for _ in range(2):
                check_any_load(model.runtime.engine, draw, lambda each: plain.runtime.engine.run([each])[0])
            assert stats_of(model).cached_tokens and stats_of(model).drafted_tokens


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text"])
def test_a_branch_has_the_bits_of_its_text_alone(name):
    texts, rows = [[IDS[:60]]], []

    def branch(depth, logits):
        rows.append(logits.copy())
        chosen = [(row * depth // 2 % len(logits), IDS[3 * depth + row]) for row in range(3)]
        texts.append([[*texts[-1][row], token] for row, token in chosen])
        return chosen

    with npgpt.load(TINY / name, threads=1) as model:
        model.runtime.engine.run([Request(IDS[:60], 9, branch=branch)])
        np.testing.assert_array_equal(rows[-1], [model.logits(text)[-1] for text in texts[-2]])
