"""Whether a reply that was held to a schema or a regular expression came to its end."""

import json
from collections.abc import Mapping
from typing import Any

from npgpt.engine.request import Generation


def why_incomplete(out: Generation, options: Mapping[str, Any]) -> str | None:
    """Say why a reply lacks the form that `options` ask for, if it does. A stop may end a regex, but not JSON."""
    pattern = next((name for name in ("json_schema", "regex") if options.get(name) is not None), None)
    if pattern and out.finish_reason in ("length", "timeout"):
        return (
            f"the reply was cut off after {len(out.tokens)} tokens, before the end of its {pattern}; "
            f"raise {'--timeout' if out.finish_reason == 'timeout' else '--max-tokens'}, or shorten the prompt"
        )
    if pattern == "json_schema" and out.finish_reason == "stop":
        try:
            json.loads(out.text, parse_int=str)
        except (ValueError, RecursionError):
            return "the reply was cut off by a stop, before the end of its json_schema; leave out the stop"
    return None
