"""A user's program, with each public name. It is only type-checked, by test_for_apps.py."""

from typing import assert_type

import numpy as np

import npgpt


def report(what: str, done: int, total: int) -> None:
    print(what, done / total)


options: npgpt.Options = {"max_tokens": 8, "steer": {0: [0.5, 1.0]}, "json_schema": {"type": "object"}}
messages: list[npgpt.Message] = [{"role": "user", "content": "Hello"}]


def generate(model: npgpt.Model) -> None:
    outs = [model.generate("a", **options), model.chat(messages, seed=1), *model.beam_search([1, 2], beams=2)]
    for out in outs + model.generate_batch(["a", [1]]) + model.chat_batch([messages]):
        assert_type(out, npgpt.Generation)
        assert_type(out.tool_calls, list[npgpt.ToolCall])
        assert_type(out.logprobs, list[npgpt.TokenLogprob] | None)
        print(out.parsed)
    for stream in model.stream("a"), model.stream_chat(messages):
        with assert_type(stream, npgpt.Stream):
            assert_type(next(stream), npgpt.Chunk)
            assert_type(stream.progress, tuple[int, int])
    assert_type(model.apply_chat_template(messages, tools=[{"type": "function"}]), str)
    model.generate("a", max_token=1)  # type: ignore[call-arg]
    model.chat(messages, temperature="hot")  # type: ignore[arg-type]


async def generate_later(model: npgpt.Model) -> None:
    assert_type([await model.agenerate("a"), await model.achat(messages)], list[npgpt.Generation])
    for stream in model.astream("a"), model.astream_chat(messages):
        async for chunk in assert_type(stream, npgpt.AsyncStream):
            assert_type(chunk.text, str)


def study(model: npgpt.Model) -> list[np.ndarray]:
    assert_type(model.info, npgpt.ModelInfo)
    assert_type(model.perplexity("a b"), npgpt.Perplexity)
    tokenizer = assert_type(model.tokenizer, npgpt.Tokenizer | None)
    ids = tokenizer.encode("a") if tokenizer else [1]
    return [
        model.logits(ids, steer={1: np.zeros(model.info.width)}),
        model.score("b", context="a", adapter="poet"),
        model.choose("a", ["b", "c"]),
        model.attentions(ids),
        model.unembed(model.hidden_states(ids)[1]),
        model.embed(["a"], "cls", dimensions=8),
        model.classify(["a"]),
        model.rerank("a", ["b"]),
    ]


def speak(speech: npgpt.SpeechModel) -> None:
    voice = assert_type(speech.clone("me.wav"), npgpt.Voice)
    assert_type(speech.speak("Hello", voice=voice), npgpt.Audio).save("hello.wav")


try:
    model = npgpt.load("gpt2", quant="int4", progress=report)
    model.close()
    speak(npgpt.load_speech("xtts", progress=report))
    npgpt.load("gpt2", quant="int3")  # type: ignore[arg-type]
except (npgpt.ContextTooLong, npgpt.InvalidRequest, npgpt.BadCheckpoint, npgpt.Unavailable) as error:
    failure: npgpt.NpgptError = error
