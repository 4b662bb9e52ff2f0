"""Small apps, one or two for each client library, that check_clients.py runs. They can reach only 127.0.0.1.

Each returns its last answer, which must hold a number that only its tool, or its index, knows.
"""

import json
import os
import sys
import traceback

import openai
import pydantic

MODEL = "local"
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
    Settings.embed_model = OpenAILikeEmbedding(model_name=MODEL, **address)
    facts = [f"The temperature in Oslo is {SECRET} degrees.", "Bread needs flour and yeast.", "A violin has 4 strings."]
    index = VectorStoreIndex.from_documents([Document(text=fact) for fact in facts])
    return str(index.as_query_engine(similarity_top_k=1).query(QUESTION))


APPS = (
    *(openai_chat, openai_responses, langchain_agent, pydantic_ai_responses, pydantic_ai_typed),
    *(instructor_extraction, llama_index_query),
)


def keep_to_loopback(event, arguments):
    host = {"socket.getaddrinfo": lambda: arguments[0], "socket.connect": lambda: arguments[1][0]}.get(event)
    if host and host() not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"an app tried to reach {host()!r}")


def record_requests(into):
    """All these libraries send through OpenAI's client."""
    base = openai._base_client.BaseClient  # noqa: SLF001
    build = base._build_request  # noqa: SLF001

    def recorded(*arguments, **keywords):
        request = build(*arguments, **keywords)
        into.append({"path": request.url.path, "body": json.loads(request.content)})
        return request

    base._build_request = recorded  # noqa: SLF001


def main(record, *only):
    sys.addaudithook(keep_to_loopback)
    record_requests(sent := [])
    lines, failed = [], False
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
