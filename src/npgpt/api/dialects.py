"""The dialects that the server speaks."""

from npgpt.api import editors, openai
from npgpt.api.dialect import Dialect

DIALECTS = (openai.DIALECT, editors.DIALECT)


def dialect_of(path: str) -> Dialect:
    """A path that no dialect lists as it stands, such as /v1/models, is OpenAI's."""
    return next((dialect for dialect in DIALECTS if path in dialect.routes), openai.DIALECT)
