"""The dialects that the server speaks."""

from collections.abc import Container

from npgpt.api import anthropic, editors, ollama, openai, rerank
from npgpt.api.dialect import Dialect

DIALECTS = (openai.DIALECT, editors.DIALECT, rerank.DIALECT, anthropic.DIALECT, ollama.DIALECT)


def dialect_of(path: str, headers: Container[str] = ()) -> Dialect:
    """Find a request's dialect by its routes, its prefixes or its key's header. Any other is OpenAI's."""
    by_path = (each for each in DIALECTS if path in each.routes or path.startswith(each.prefixes))
    by_header = (each for each in DIALECTS if each.key_header in headers)
    return next(by_path, None) or next(by_header, openai.DIALECT)
