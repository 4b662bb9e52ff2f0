"""npgpt cache"""

from typing import TYPE_CHECKING

import click

from npgpt.cli.options import json_option
from npgpt.cli.terminal import note, print_json, warn, write
from npgpt.errors import InvalidRequest

if TYPE_CHECKING:
    from npgpt.quantisation.cache import CacheEntry


@click.command("cache")
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.argument("model", required=False)
@json_option
def command(action: str, model: str | None, as_json: bool) -> None:
    """List or clear the models that --quant has quantised.

    MODEL narrows it to the entries listed under that name.
    """
    from npgpt.binding.memory import in_units
    from npgpt.quantisation import cache

    entries = [entry for entry in cache.entries() if model in (None, entry.source)]
    if action == "clear":
        if model is not None and not entries:
            raise InvalidRequest(f"the cache has no entry named {model!r:.200}; `npgpt cache list` shows the names")
        entries = remove_entries(entries)
    if as_json:
        print_json({"entries": [entry._asdict() | {"folder": str(entry.folder)} for entry in entries]})
        return
    for entry in entries:
        write(f"{entry.folder.name}  {entry.precision}  {in_units(entry.bytes):>9}  {entry.source}\n")
    size, where = in_units(sum(entry.bytes for entry in entries)), cache.cache_folder()
    note(f"removed {size} from {where}" if action == "clear" else f"{size} in {where}")


def remove_entries(entries: "list[CacheEntry]") -> "list[CacheEntry]":
    """Delete quantised models, and return those that are gone."""
    from npgpt.quantisation import cache

    in_use = [entry for entry in entries if not cache.remove(entry)]
    for entry in in_use:
        warn(f"kept {entry.folder.name} ({entry.source}), which another process is using")
    cache.remove_leftovers()
    return [entry for entry in entries if entry not in in_use]
