import json
import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npgpt
from npgpt import NpgptError, Voice, load_speech
from tests.speech import checkpoint, recipe
from tests.support.tiny import TINY

SHORT = {"max_tokens": 10, "seed": 1}


def edited(xtts_folder, tmp_path, change):
    folder = shutil.copytree(xtts_folder, tmp_path / "edited")
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_stream_comes_in_parts_that_add_up_to_the_whole(tts):
    chunks = [chunk.samples for chunk in tts.stream("Hello there.", max_tokens=20, seed=3)]
    assert len(chunks) == 3
    np.testing.assert_array_equal(np.concatenate(chunks), tts.speak("Hello there.", max_tokens=20, seed=3).samples)


def test_the_seed_and_the_voice_matter(tts):
    assert tts.voices == recipe.PRESETS
    default = tts.speak("Hello.", **SHORT).pcm()
    assert tts.speak("Hello.", voice=recipe.PRESETS[0], **SHORT).pcm() == default
    assert tts.speak("Hello.", voice=recipe.PRESETS[1], **SHORT).pcm() != default
    assert tts.speak("Hello.", max_tokens=10, seed=2).pcm() != default


def test_concurrent_calls_equal_their_lone_runs(tts):
    def say(number):
        return tts.speak(f"Number {number}.", voice=recipe.PRESETS[number % 2], max_tokens=12, seed=number).pcm()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(say, range(6))) == [say(number) for number in range(6)]


def test_a_long_text_is_its_pieces_with_pauses_between(tts):
    sentences = [f"{word} " * 35 + "end." for word in ("alpha", "gamma")]
    first, second = (tts.speak(sentence, **SHORT).samples for sentence in sentences)
    whole = tts.speak(" ".join(sentences), **SHORT).samples
    np.testing.assert_array_equal(whole, np.concatenate([first, np.zeros(10000), second]))


def test_the_stop_code_ends_a_piece_and_keeps_its_latent(xtts_folder, tmp_path, golden, golden_voice):
    stop = int(golden["greedy codes"][4])
    folder = edited(xtts_folder, tmp_path, lambda config: config["model_args"].update(gpt_stop_audio_token=stop))
    with load_speech(folder) as model:
        samples = model.speak(recipe.TEXT, voice=golden_voice, temperature=0).samples
    assert len(samples) == int(5 * 4 * 24000 / 22050) * 256


def test_sampling_defaults_to_the_config_and_greedy_is_penalised(tts, xtts_folder, tmp_path):
    prefix = recipe.noise("prefix", (5, checkpoint.WIDTH))
    plain = tts.codes(prefix, temperature=0, repetition_penalty=1, max_tokens=80).codes
    penalised = tts.codes(prefix, temperature=0, max_tokens=80).codes
    assert len(set(plain)) < len(set(penalised)) == 80
    folder = edited(xtts_folder, tmp_path, lambda config: config.update(temperature=0, repetition_penalty=1))
    with load_speech(folder) as model:
        assert model.codes(prefix, max_tokens=80).codes == plain


@pytest.mark.parametrize("code", [1, 2, 1024])
def test_codes_1_and_1024_count_as_seen_from_the_start(tmp_path, code):
    state = checkpoint.tensors() | {"gpt.mel_head.bias": 9 * (np.arange(1026) == code).astype(np.float32)}
    with load_speech(checkpoint.write_coqui(tmp_path, state)) as model:
        (first,) = model.codes(recipe.noise("prefix", (5, checkpoint.WIDTH)), temperature=0, max_tokens=1).codes
    assert (first == code) == (code == 2)


def test_the_length_limit_is_reached_and_reported(tmp_path, caplog):
    state = checkpoint.tensors() | {"gpt.mel_head.bias": np.where(np.arange(1026) == 1025, -99, 0).astype(np.float32)}
    with load_speech(checkpoint.write_coqui(tmp_path, state)) as model, caplog.at_level(logging.WARNING):
        assert len(model.codes(np.ones((436, checkpoint.WIDTH), np.float32), max_tokens=10**6).codes) == 602
        assert model.speak("Hello.", speed=4).seconds == pytest.approx(7, abs=0.1)
    assert "cut short" in caplog.text


def test_closing_a_stream_frees_its_cache(tts):
    stream = tts.stream("Hello.", seed=1)
    next(stream)
    assert tts._engine.stats().pages_used
    stream.close()
    assert not tts._engine.stats().pages_used


def test_a_closed_model_says_so(xtts_folder):
    before = set(threading.enumerate())
    with load_speech(xtts_folder, threads=2) as model:
        stream = model.stream("Hello.", seed=1)
        next(stream)
        model.speak("Hello.", max_tokens=20)  # meanwhile the stream's codes pile up
    for use in lambda: list(stream), lambda: model.speak("Hello."):
        with pytest.raises(NpgptError, match="closed"):
            use()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (" ... ", {}, "no words"),
        (None, {}, "must be a string"),
        ("a\ud800", {}, "surrogate"),
        pytest.param("a" * 100_001, {}, "100,000", id="long"),
        ("a", {"voice": "Nobody"}, "unknown voice 'Nobody'.*Low Voice"),
        ("a", {"voice": 3}, "preset's name or a Voice"),
        ("a", {"voice": Voice(np.ones((32, 64)), np.ones(512))}, "width 64"),
        ("a", {"language": "ja"}, "Japanese"),
        ("a", {"speed": 0}, "speed"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"min_p": 0.1}, "unknown keyword 'min_p'"),
    ],
)
def test_the_call_itself_refuses_bad_arguments(tts, text, options, cause):
    with pytest.raises(NpgptError, match=cause):
        tts.stream(text, **options)


@pytest.mark.parametrize("prefix", [None, [[1.0]], np.ones((2, 5), np.float32), np.ones((2000, 128), np.float32)])
def test_bad_prefixes(tts, prefix):
    with pytest.raises(NpgptError, match=r"prefix|context"):
        tts.codes(prefix)


def test_an_int4_map_takes_its_head_count_from_the_base(xtts_folder, tmp_path):
    base = edited(xtts_folder, tmp_path, lambda config: config["model_args"].update(gpt_n_heads=4))
    with load_speech(
        recipe.write_int4(tmp_path / "int4", checkpoint.tensors()), base=base, nibble_order="low"
    ) as model:
        assert model._architecture.dims.heads == 4


def test_a_cache_too_small_for_a_piece(xtts_folder):
    with load_speech(xtts_folder, kv_memory="300kB") as model, pytest.raises(NpgptError, match="kv_memory"):
        model.speak("Hello.")


def test_each_loader_refuses_the_other_kind_of_model(xtts_folder):
    with pytest.raises(NpgptError, match="text model"):
        load_speech(TINY / "gpt2")
    with pytest.raises(NpgptError, match="load_speech"):
        npgpt.load(xtts_folder)


@pytest.mark.parametrize(
    ("values", "cause"),
    [(None, "lacks the tensor"), (np.ones((1, 6, 5), np.float32), "shape"), (np.full((1, 6, 7), np.nan, "f4"), "NaN")],
)
def test_a_damaged_vocoder(tmp_path, values, cause):
    state = checkpoint.tensors() | {"hifigan_decoder.waveform_decoder.conv_post.weight": values}
    with pytest.raises(NpgptError, match=cause):
        load_speech(checkpoint.write_coqui(tmp_path, {name: each for name, each in state.items() if each is not None}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config: config["model_args"].update(gpt_use_perceiver_resampler=False), "perceiver"),
        (lambda config: config["model_args"].update(gpt_start_audio_token=8192), "start code 8192"),
        (lambda config: config["model_args"].update(output_sample_rate=44100), "output_sample_rate"),
        (lambda config: config.update(gpt_cond_chunk_len=0), "gpt_cond_chunk_len"),
        (lambda config: config.update(top_k="many"), "top_k"),
    ],
)
def test_bad_configs(xtts_folder, tmp_path, change, cause):
    with pytest.raises(NpgptError, match=cause):
        load_speech(edited(xtts_folder, tmp_path, change))
