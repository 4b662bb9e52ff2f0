"""npgpt cache"""

import click

from npgpt.cli.options import json_option
from npgpt.cli.terminal import note, print_json, write
from npgpt.errors import InvalidRequest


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
        in_use = [entry for entry in entries if not cache.remove(entry)]
        for entry in in_use:
            note(f"npgpt: warning: kept {entry.folder.name} ({entry.source}), which another process is using")
            entries.remove(entry)
        cache.remove_leftovers()
    if as_json:
        print_json({"entries": [entry._asdict() | {"folder": str(entry.folder)} for entry in entries]})
        return
    for entry in entries:
        write(f"{entry.folder.name}  {entry.precision}  {in_units(entry.bytes):>9}  {entry.source}\n")
    size, where = in_units(sum(entry.bytes for entry in entries)), cache.cache_folder()
    note(f"removed {size} from {where}" if action == "clear" else f"{size} in {where}")
