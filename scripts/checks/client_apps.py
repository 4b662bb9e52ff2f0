"""Small apps, one or two for each client library, that check_clients.py runs. They can reach only 127.0.0.1.

Each returns its last answer, which must hold a number that only its tool, or its index, knows.
"""

import json
import os
import sys
import traceback

import httpx
import httpx2
import openai
import pydantic

MODEL, EMBEDDER = "local", "all-MiniLM-L6-v2"
HOST = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
QUESTION = "What is the temperature in Oslo?"
SECRET = "17"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "Get the temperature in a city.", "parameters": PARAMETERS}


def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    return f"{SECRET} degrees" if "Oslo" in city else "unknown"


class Place(pydantic.BaseModel):
    city: str


class Temperature(pydantic.BaseModel):
    degrees: int


def openai_chat():
    client, messages = openai.OpenAI(), [{"role": "user", "content": QUESTION}]
    options = {"model": MODEL, "tools": [{"type": "function", "function": FUNCTION}], "temperature": 0}
    messages.append(client.chat.completions.create(messages=messages, **options).choices[0].message)
    for call in messages[-1].tool_calls:
        result = get_temperature(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    chunks = client.chat.completions.create(messages=messages, stream=True, **options)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def openai_responses():
    client, items = openai.OpenAI(), [{"role": "user", "content": QUESTION}]
    options = {"model": MODEL, "tools": [{"type": "function", **FUNCTION}], "temperature": 0}
    items += client.responses.create(input=items, **options).output
    for call in [item for item in items[1:] if item.type == "function_call"]:
        result = get_temperature(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    with client.responses.stream(input=items, **options) as stream:
        return stream.get_final_response().output_text


def langchain_agent():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=MODEL, temperature=0, streaming=True), tools=[get_temperature])
    return agent.invoke({"messages": [("user", QUESTION)]}, {"recursion_limit": 6})["messages"][-1].content


def pydantic_ai_responses():
    from pydantic_ai import Agent

    agent = Agent(f"openai:{MODEL}", tools=[get_temperature], model_settings={"temperature": 0})
    return agent.run_sync(QUESTION).output


def pydantic_ai_typed():
    from pydantic_ai import Agent

    model = f"openai-chat:{MODEL}"
    place = Agent(model, output_type=Place, model_settings={"temperature": 0}).run_sync(QUESTION).output
    return get_temperature(place.city)


def instructor_extraction():
    import instructor

    ask, messages = instructor.from_openai(openai.OpenAI()).create, [{"role": "user", "content": QUESTION}]
    place = ask(model=MODEL, response_model=Place, messages=messages, temperature=0)
    messages = [{"role": "user", "content": f"It is {get_temperature(place.city)} in {place.city}. {QUESTION}"}]
    return str(ask(model=MODEL, response_model=Temperature, messages=messages, temperature=0).degrees)


def llama_index_query():
    from llama_index.core import Document, Settings, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike

    address = {"api_base": os.environ["OPENAI_BASE_URL"], "api_key": "none"}
    Settings.tokenizer = str.split  # not tiktoken, which downloads its tables
    Settings.llm = OpenAILike(model=MODEL, is_chat_model=True, temperature=0, max_tokens=60, **address)
    Settings.embed_model = OpenAILikeEmbedding(model_name=EMBEDDER, **address)
    facts = [f"The temperature in Oslo is {SECRET} degrees.", "Bread needs flour and yeast.", "A violin has 4 strings."]
    index = VectorStoreIndex.from_documents([Document(text=fact) for fact in facts])
    return str(index.as_query_engine(similarity_top_k=1).query(QUESTION))


def anthropic_messages():
    import anthropic

    client, messages = anthropic.Anthropic(base_url=HOST, api_key="none"), [{"role": "user", "content": QUESTION}]
    tools = [{"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": PARAMETERS}]
    options = {"model": MODEL, "tools": tools, "max_tokens": 100, "extra_body": {"temperature": 0}}
    counted = client.messages.count_tokens(model=MODEL, tools=tools, messages=messages).input_tokens
    with client.messages.stream(messages=messages, **options) as stream:
        reply = stream.get_final_message()
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": get_temperature(**block.input)}
        for block in reply.content
        if block.type == "tool_use"
    ]
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return client.messages.create(messages=messages, **options).content[0].text


def ollama_chat():
    import ollama

    client, messages = ollama.Client(host=HOST), [{"role": "user", "content": QUESTION}]
    options = {"model": MODEL, "tools": [get_temperature], "options": {"temperature": 0, "num_predict": 100}}
    messages.append(client.chat(messages=messages, **options).message)
    for call in messages[-1].tool_calls:
        messages.append({"role": "tool", "content": get_temperature(**call.function.arguments)})
    return "".join(part.message.content for part in client.chat(messages=messages, stream=True, **options))


def ollama_index():
    import ollama

    client, facts = ollama.Client(host=HOST), ["A violin has 4 strings.", f"It is {SECRET} degrees in Oslo."]
    assert [each.model for each in client.list().models] == [
        f"{MODEL}:latest",
        f"sentence-transformers/{EMBEDDER}:latest",
    ]
    assert [part.status for part in client.pull(EMBEDDER, stream=True)] == ["success"]
    assert client.show(EMBEDDER).capabilities == ["embedding"]
    asked, rows = (
        client.embeddings(EMBEDDER, QUESTION).embedding,
        client.embed(EMBEDDER, facts, keep_alive=0).embeddings,
    )
    assert [each.model for each in client.ps().models] == [f"{MODEL}:latest"]
    _, best = max(
        (sum(a * b for a, b in zip(asked, row, strict=True)), fact) for row, fact in zip(rows, facts, strict=True)
    )
    shape = Temperature.model_json_schema()
    return client.generate(MODEL, f"{best} {QUESTION}", format=shape, options={"temperature": 0}).response


def three_clients_agree():
    import anthropic
    import ollama

    asked = {"model": MODEL, "messages": [{"role": "user", "content": "Tell me of Tromsø."}]}
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "seed": 3}
    limited, options = asked | {"max_tokens": 24, "extra_body": sampling}, sampling | {"num_predict": 24}
    first, second = openai.OpenAI().chat.completions, anthropic.Anthropic(base_url=HOST, api_key="none").messages
    third = ollama.Client(host=HOST)
    with second.stream(**limited) as stream:
        streamed = "".join(stream.text_stream)
    (text,) = {
        first.create(**limited).choices[0].message.content,
        "".join(chunk.choices[0].delta.content or "" for chunk in first.create(**limited, stream=True)),
        second.create(**limited).content[0].text,
        streamed,
        third.chat(**asked, options=options).message.content,
        "".join(part.message.content for part in third.chat(**asked, options=options, stream=True)),
    }
    return text and f"{SECRET}: all six are {text}"


def langchain_ollama():
    from langchain_ollama import ChatOllama

    model = ChatOllama(model=MODEL, base_url=HOST, temperature=0, num_predict=100, validate_model_on_init=True)
    model, messages = model.bind_tools([get_temperature]), [("user", QUESTION)]
    messages.append(model.invoke(messages))
    for call in messages[-1].tool_calls:
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": get_temperature(**call["args"])})
    return "".join(chunk.content for chunk in model.stream(messages))


def llama_index_ollama():
    from llama_index.core import Settings
    from llama_index.core.llms import ChatMessage
    from llama_index.core.tools import FunctionTool
    from llama_index.llms.ollama import Ollama

    Settings.tokenizer = str.split
    llm = Ollama(MODEL, base_url=HOST, temperature=0, request_timeout=600, additional_kwargs={"num_predict": 100})
    tools, messages = [FunctionTool.from_defaults(get_temperature)], [ChatMessage(role="user", content=QUESTION)]
    reply = llm.chat_with_tools(tools, chat_history=list(messages))
    messages.append(reply.message)
    for call in llm.get_tool_calls_from_response(reply):
        messages.append(ChatMessage(role="tool", content=get_temperature(**call.tool_kwargs)))
    return "".join(part.delta or "" for part in llm.stream_chat_with_tools(tools, chat_history=messages))


APPS = (
    *(openai_chat, openai_responses, langchain_agent, pydantic_ai_responses, pydantic_ai_typed),
    *(instructor_extraction, llama_index_query, anthropic_messages, ollama_chat, ollama_index),
    *(three_clients_agree, langchain_ollama, llama_index_ollama),
)


def keep_to_loopback(event, arguments):
    host = {"socket.getaddrinfo": lambda: arguments[0], "socket.connect": lambda: arguments[1][0]}.get(event)
    if host and host() not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"an app tried to reach {host()!r}")


def record_requests(into):
    """All these libraries send through httpx or httpx2."""
    for client in httpx.Client, httpx.AsyncClient, httpx2.Client, httpx2.AsyncClient:

        def send(self, request, send=client.send, **keywords):
            into.append({"path": request.url.path, "body": json.loads(request.content or "null")})
            return send(self, request, **keywords)

        client.send = send


def main(record, *only):
    sys.addaudithook(keep_to_loopback)
    record_requests(sent := [])
    with open(record, encoding="utf-8") as file:
        lines, failed = [line for line in file if only and json.loads(line)["app"] not in only], False
    for app in APPS:
        if only and app.__name__ not in only:
            continue
        sent.clear()
        try:
            answer = app()
        except Exception:
            answer = ""
            traceback.print_exc(limit=-2)
        failed |= SECRET not in answer
        print(
            f"{'ok' if SECRET in answer else 'FAILED':7}{app.__name__:24}{len(sent)} requests  {answer!r}", flush=True
        )
        lines += [json.dumps({"app": app.__name__} | request) + "\n" for request in sent]
    with open(record, "w", encoding="utf-8") as file:
        file.writelines(lines)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
