"""Beams, choices, attention weights, steering and the logit lens. scripts/goldens/make_research_golden.py says more."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import npgpt
from npgpt import cluster
from npgpt.loading import probes
from tests.cluster.in_process import run_stages_here
from tests.support.tiny import TINY, assert_close, backend_of, edit_config, page_bytes, stats_of

GOLDEN = dict(np.load(Path(__file__).parent / "engine" / "research.npz"))
IDS, ROWS = GOLDEN["ids"].tolist(), GOLDEN["rows"]
STEER = {0: GOLDEN["vectors"][0], 2: GOLDEN["vectors"][1].tolist()}


@pytest.fixture(scope="module", params=["numpy", "native"])
def model(request):
    with npgpt.load(TINY / "llama", backend=request.param) as loaded:
        yield loaded


@pytest.fixture
def rows(model, monkeypatch):
    return count_rows(model, monkeypatch)


def count_rows(model, monkeypatch):
    """The number of tokens in each step."""
    counts, step = [], backend_of(model).step

    def counting(spans, pause=None):
        counts.append(sum(len(span.inputs) for span in spans))
        return step(spans, pause)

    monkeypatch.setattr(backend_of(model), "step", counting)
    return counts


def softmax_of_scores(model, context, options, **keywords):
    sums = np.array([model.score(option, context, **keywords).sum(dtype=np.float64) for option in options])
    return np.exp(sums - np.logaddexp.reduce(sums))


@pytest.mark.parametrize("case", json.loads(str(GOLDEN["beams"])))
def test_beams_equal_those_of_transformers(model, case):
    settings = [case[name] for name in ("prompt", "beams", "max_tokens", "length_penalty")]
    outs = model.beam_search(*settings, ignore_eos=True, stop_token_ids=case["ends"])
    assert [out.tokens for out in outs] == case["tokens"]
    assert [out.finish_reason == "stop" for out in outs] == [tokens[-1] in case["ends"] for tokens in case["tokens"]]


def test_one_beam_is_greedy(model):
    (out,) = model.beam_search(IDS[:5], 1, stop_token_ids=[282])
    greedy = model.generate(IDS[:5], temperature=0, stop_token_ids=[282])
    assert (out.tokens, out.text, out.finish_reason, out.prompt_tokens) == (greedy.tokens, greedy.text, "stop", 5)


def test_beams_end_at_the_models_own_end_token(tiny_copy):
    case = json.loads(str(GOLDEN["beams"]))[1]
    folder = edit_config(tiny_copy("llama"), eos_token_id=case["ends"])
    for file in folder.glob("tokenizer*"):  # which would say that this token is ordinary text
        file.unlink()
    with npgpt.load(folder, backend="numpy") as model:
        assert [out.tokens for out in model.beam_search(case["prompt"], max_tokens=40)] == case["tokens"]


def test_beams_share_the_prompt_and_each_step(model, rows):
    outs = model.beam_search(IDS[:70], 4, 10, ignore_eos=True, cache_salt="beams")
    assert rows == [70] + [4] * 9 and stats_of(model).pages_used == 0
    for out in outs:
        assert_close(np.array([each.logprob for each in out.logprobs]), model.score(out.tokens, IDS[:70]))


@pytest.mark.parametrize(("length", "room"), [(189, 3), (192, 0)])
def test_beams_end_with_the_context(model, length, room):
    outs = model.beam_search((IDS * 2)[:length], 2, ignore_eos=True)
    assert [(len(out.tokens), out.finish_reason) for out in outs] == [(room, "length")] * 2


def test_choose_reads_its_context_once(model, rows):
    options = [[5], [6, 7, 8], [6, 7, 9], [6], [10, 11], [5]]
    chosen = model.choose(IDS[:50], options, cache_salt="choose")
    assert rows == [50, 3] and chosen.dtype == np.float32
    np.testing.assert_allclose(chosen, softmax_of_scores(model, IDS[:50], options), rtol=1e-3)


@pytest.mark.parametrize("keywords", [{}, {"steer": STEER}], ids=["plain", "steered"])
@pytest.mark.parametrize(
    "options", [[" yes", " no"], [[n, n % 7] for n in range(70)], [IDS[:19], IDS[:20], IDS[:16], IDS[1:18]]]
)
def test_choose_is_the_softmax_of_the_scores(model, options, keywords):
    expected = softmax_of_scores(model, "Is it so?" * 5, options, **keywords)
    np.testing.assert_allclose(model.choose("Is it so?" * 5, options, **keywords), expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama", "mistral", "lfm2", "qwen3_next"])
@pytest.mark.parametrize("steered", [False, True])
def test_choose_reads_its_context_once_with_no_prefix_cache(name, steered, backend, monkeypatch):
    options = [[5], *([n, n % 7] for n in range(70)), *(IDS[n : n + 20] for n in range(5)), IDS[:90]]
    with npgpt.load(TINY / name, backend=backend, prefix_memory=0) as model:
        keywords = {"steer": {1: np.linspace(-1, 1, model.info.width)}} if steered else {}
        expected = [softmax_of_scores(model, IDS[:10], some, **keywords) for some in (options[:71], options[71:76])]
        longest = [IDS[:90], [*IDS[:88], 3, 4]]
        expected.append(softmax_of_scores(model, IDS[:10], longest, **keywords))
        for some, weights in zip((options[:71], options[71:76], longest), expected, strict=True):
            np.testing.assert_allclose(model.choose(IDS[:10], some, **keywords), weights, rtol=2e-3)
        rows = count_rows(model, monkeypatch)
        model.choose(IDS[:10], options, **keywords)
        assert rows == [10, *[32] * 7, 30] and stats_of(model).pages_used == 0


def test_choose_runs_as_many_options_at_once_as_the_cache_holds(model):
    options = [[n, 2] for n in range(20)]
    with npgpt.load(TINY / "llama", kv_memory=4 * page_bytes(model)) as small:
        np.testing.assert_allclose(small.choose(IDS[:40], options), softmax_of_scores(model, IDS[:40], options), 1e-3)


def test_choose_scores_options_on_both_sides_of_the_short_context():
    context, options = (IDS * 2)[:148], [[5], [6, 7, 8], [6, 7, 8, 9], [6, 7, 8, 9, 10]]
    with npgpt.load(TINY / "phi3_long") as model:
        np.testing.assert_allclose(model.choose(context, options), softmax_of_scores(model, context, options), 1e-4)


@pytest.mark.parametrize("name", [key.split()[1] for key in GOLDEN if key.startswith("attentions")])
def test_attentions_agree_with_transformers(name, backend):
    with npgpt.load(TINY / name, backend=backend) as model:
        weights = model.attentions(IDS)
    assert weights.dtype == np.float32 and weights.shape[2:] == (100, 100) and not np.triu(weights, 1).any()
    np.testing.assert_allclose(weights[:, :, ROWS[1:]], GOLDEN[f"attentions {name}"], atol=2e-5)


def test_attentions_that_cannot_fit_are_refused_before_any_work(model, rows, monkeypatch):
    monkeypatch.setattr(probes, "available_memory", lambda: 100_000)
    with pytest.raises(npgpt.Unavailable, match="attentions of 100 tokens need"):
        model.attentions(IDS)
    assert not rows


def test_unembed_from_many_threads(model):
    states = model.hidden_states(IDS)
    with ThreadPoolExecutor(4) as pool:
        for lens in pool.map(model.unembed, [states[:-1]] * 4):
            assert_close(lens[1, ROWS], GOLDEN["lens"])
    assert_close(model.unembed(states[1, 40].tolist()), GOLDEN["lens"][1])
    assert model.unembed(states[0, :0]).shape == (0, 307)


def test_steering_agrees_with_transformers_and_reaches_each_call(model):
    logits = model.logits(IDS, steer=STEER)
    assert_close(logits[ROWS], GOLDEN["steered"])
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert_close(model.score(IDS, steer=STEER), logprobs[range(99), IDS[1:]])
    assert_close(model.hidden_states(IDS, steer=STEER)[0], model.hidden_states(IDS)[0] + STEER[0])
    moved = model.attentions(IDS, steer={2: STEER[2]}) != model.attentions(IDS)
    assert moved.any(axis=(1, 2, 3)).tolist() == [False, False, True]
    assert model.beam_search(IDS[:70], 1, 12, steer=STEER, ignore_eos=True)[0].tokens == list(GOLDEN["steered greedy"])


def test_a_steered_request_shares_no_prefix_and_moves_no_other(model):
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "cache_salt": "steer"}
    outs = [model.generate(IDS[:70], steer=steer, **options) for steer in (STEER, None, STEER, {})]
    assert [out.cached_tokens for out in outs] == [0, 0, 0, 69]
    assert outs[0].tokens == outs[2].tokens == list(GOLDEN["steered greedy"]) != outs[1].tokens
    streams = [model.stream(IDS[:70], steer=steer, **options) for steer in (None, STEER)]
    assert [[chunk.tokens[0] for chunk in stream] for stream in streams] == [outs[1].tokens, outs[0].tokens]


def test_steering_reaches_the_matrices_of_a_quantised_encoder():
    def states(backend):
        with npgpt.load(TINY.parent / "encoders" / "bert", backend=backend, quant="int8") as model:
            return model.hidden_states("a b c", steer=dict(enumerate(np.random.default_rng(0).normal(size=(2, 32)))))

    np.testing.assert_allclose(states("native"), states("numpy"), atol=0.02)


def test_an_encoder_can_be_looked_into_and_predicts_nothing(backend):
    with npgpt.load(TINY.parent / "encoders" / "bert", backend=backend) as model:
        weights, states = model.attentions("a b c"), model.hidden_states("a b c")
        assert states.shape[1] == weights.shape[2] == len(model.tokenizer.encode("a b c"))
        np.testing.assert_allclose(weights, GOLDEN["encoder"], atol=2e-5)
        vector = np.arange(model.info.width) / 9
        assert_close(model.hidden_states("a b c", steer={1: vector})[1], states[1] + vector)
        for call in model.beam_search, lambda text: model.choose(text, ["b"]), lambda _: model.unembed(states[0]):
            with pytest.raises(npgpt.InvalidRequest, match="is an encoder"):
                call("a")


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
@pytest.mark.parametrize("stages", [None, 2])
def test_a_hybrid_whole_and_as_a_pipeline(name, stages, monkeypatch):
    run_stages_here(monkeypatch)
    with cluster.load(TINY / name, stages=stages) if stages else npgpt.load(TINY / name) as model:
        assert [out.tokens for out in model.beam_search(IDS[:30], 4, 12, ignore_eos=True)] == GOLDEN[
            f"beams {name}"
        ].tolist()
        options = [[5], [6, 7, 8], [6, 9, 9]]
        np.testing.assert_allclose(model.choose(IDS[:40], options), softmax_of_scores(model, IDS[:40], options), 1e-5)
        if not stages:
            assert model.unembed(model.hidden_states(IDS[:9])[1]).shape == (9, model.info.vocab)
            return
        for call in model.attentions, model.unembed:
            with pytest.raises(npgpt.InvalidRequest, match=f"{call.__name__} needs .* a pipeline"):
                call(IDS[:64])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.generate("a", steer=[1.0] * 64), "steer must map"),
        (lambda m: m.generate("a", steer={3: [1.0] * 64}), "block in steer .* 0 to 2"),
        (lambda m: m.logits("a", steer={0: [1.0] * 63}), r"steer\[0\] .* width, 64"),
        (lambda m: m.score("ab", steer={0: np.ones((2, 64))}), "one vector"),
        (lambda m: m.hidden_states("a", steer={0: [1e300] * 64}), "too large for float32"),
        (lambda m: m.attentions("a", steer={0: ["1"] * 64}), "real numbers"),
        (lambda m: m.logits("a", temperature=1), "unknown keyword 'temperature'"),
        (lambda m: m.logits("a", adapter="poet"), "adapter.* not 'poet'"),
        (lambda m: m.unembed(1.0), "width, 64"),
        (lambda m: m.unembed([[1.0] * 64, [1.0]]), "real numbers"),
        (lambda m: m.beam_search("a", 0), "beams .* 1 to 64"),
        (lambda m: m.beam_search("a", length_penalty=float("nan")), "length_penalty"),
        (lambda m: m.beam_search("a", top_k=3), "unknown keyword 'top_k'"),
        (lambda m: m.choose("a", "yes"), "a list of options"),
        (lambda m: m.choose("a", []), "at least one"),
        (lambda m: m.choose("a", ["b", ""]), "an option is empty"),
        (lambda m: m.choose("a", [[1], [307]]), "an option .* 0 to 306"),
        (lambda m: m.choose([307], [[1]]), "0 to 306"),
        (lambda m: m.choose(IDS, [[1], IDS]), "context is 192"),
    ],
)
def test_bad_input_is_named(model, call, cause):
    with pytest.raises(npgpt.InvalidRequest, match=cause):
        call(model)
