"""The official client on real models."""

from tests.support.hub import on_the_hub


def test_gpt2(start_server):
    with start_server(model=on_the_hub("openai-community/gpt2")) as server:
        request = {"model": "gpt2", "prompt": "Hello, my name is", "max_tokens": 6, "temperature": 0}
        whole = server.client.completions.create(**request).choices[0].text
        pieces = [chunk.choices[0].text for chunk in server.client.completions.create(stream=True, **request)]
    assert whole == "".join(pieces) == " John. I'm a writer"  # as transformers gives it


def test_smollm2(start_server):
    name = on_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    with start_server(model=name) as server:
        request = {"model": name, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        (whole,) = server.client.chat.completions.create(temperature=0, **request).choices
        chunks = server.client.chat.completions.create(temperature=0, stream=True, **request)
        streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert whole.message.content == streamed == "The capital of France is Paris."  # as transformers gives it
    assert whole.finish_reason == "stop"
