"""OpenAI's API, with what vLLM and llama.cpp have added to it."""

from collections.abc import Sequence

from npgpt.api.card import Card
from npgpt.api.dialect import Dialect
from npgpt.api.encoding import Json
from npgpt.api.openai import bodies, choices, responses


def model_object(card: Card) -> Json:
    fields: Json = {"id": card.name, "object": "model", "created": int(card.modified), "owned_by": "npgpt"}
    if "speech" not in card.capabilities:  # vLLM's name for it, and OpenRouter's
        fields |= dict.fromkeys(("max_model_len", "context_length"), card.context)
    return fields | {"parent": card.parent or None, "capabilities": card.capabilities}


def _model_list(cards: Sequence[Card]) -> Json:
    return {"object": "list", "data": list(map(model_object, cards))}


DIALECT = Dialect(
    routes={
        "/v1/completions": bodies.CompletionBody,
        "/v1/chat/completions": bodies.ChatBody,
        "/v1/responses": responses.ResponsesBody,
        "/v1/embeddings": bodies.EmbeddingsBody,
        "/v1/audio/speech": bodies.SpeechBody,
        "/tokenize": bodies.TokenizeBody,
        "/detokenize": bodies.DetokenizeBody,
    },
    error=choices.error_object,
    listings={"/v1/models": _model_list},
)
