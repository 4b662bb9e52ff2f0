"""OpenAI's API, with what vLLM and llama.cpp have added to it."""

from npgpt.api.dialect import Dialect
from npgpt.api.openai import bodies, choices, responses

DIALECT = Dialect(
    routes={
        "/v1/completions": bodies.CompletionBody,
        "/v1/chat/completions": bodies.ChatBody,
        "/v1/responses": responses.ResponsesBody,
        "/v1/embeddings": bodies.EmbeddingsBody,
        "/tokenize": bodies.TokenizeBody,
        "/detokenize": bodies.DetokenizeBody,
    },
    error=choices.error_object,
)
