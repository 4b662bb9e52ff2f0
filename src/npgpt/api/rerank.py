"""Reranking, in the shape that llama.cpp, vLLM and Cohere share."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from npgpt.api.call import Call
from npgpt.api.dialect import Dialect, EmbeddingBody
from npgpt.api.encoding import Json
from npgpt.api.openai.choices import error_object, input_usage
from npgpt.engine.request import Generation


def _text(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


class RerankBody(EmbeddingBody):
    task = "rerank"
    unimplemented = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,), "truncate": (True,)}
    ignored = {"user", "priority"}

    query: str
    documents: list[Annotated[str, BeforeValidator(_text)]] = Field(min_length=1, max_length=2048, fail_fast=True)
    top_n: int = Field(0, ge=0)  # 0: all
    return_documents: bool = True
    raw_scores: bool = False  # logits, in place of their sigmoids

    def call(self) -> Call:
        return Call(self.options(), self.documents, query=self.query)

    def reply(self, call: Call, vectors: Sequence[np.ndarray], results: Sequence[Generation], model_name: str) -> Json:
        logits = np.array(vectors, np.float64).ravel()
        scores = logits if self.raw_scores else np.exp(-np.logaddexp(0, -logits))
        ranked = (
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            | ({"truncated_tokens": cut} if (cut := results[index].truncated_tokens) else {})
            for index in np.argsort(-logits, kind="stable")[: self.top_n or None].tolist()
        )
        head = {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": model_name}
        return head | {"results": ranked, "usage": input_usage(results)}


DIALECT = Dialect(dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody), error_object)
