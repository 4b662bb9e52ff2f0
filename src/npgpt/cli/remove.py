"""npgpt remove"""

from typing import TYPE_CHECKING

import click

from npgpt.cli.cache import remove_entries
from npgpt.cli.terminal import note, write
from npgpt.errors import NpgptError

if TYPE_CHECKING:
    from npgpt.quantisation.cache import CacheEntry


@click.command("remove")
@click.argument("model")
@click.option("-y", "--yes", is_flag=True, help="Don't ask.")
def command(model: str, yes: bool) -> None:
    """Delete a downloaded model, and its quantised copies, after asking."""
    from npgpt.binding.memory import in_units
    from npgpt.checkpoints.hub import plan_removal
    from npgpt.quantisation import cache

    plan = plan_removal(model)
    paths, copies = sorted({*plan.repos, *plan.files}), [each for each in cache.entries() if _is_copy(each, model)]
    write(f"This deletes {in_units(plan.expected_freed_size)} from the Hub's cache, which other programs share:\n")
    write("".join(f"  {path}\n" for path in paths))
    for copy in copies:
        write(f"It also deletes npgpt's {copy.precision} copy, of {in_units(copy.bytes)}:\n  {copy.folder}\n")
    if not (yes or click.confirm("Delete?", err=True)):
        raise NpgptError("nothing was deleted")
    plan.execute()
    remove_entries(copies)
    if left := [path for path in paths if path.exists()]:  # the Hub's client only logs a failure
        raise NpgptError(f"could not delete all of {left[0]}: check its permissions")
    note(f"removed {model}")


def _is_copy(entry: "CacheEntry", model: str) -> bool:
    """Whether an entry was made from this download, or from a part of it. A local folder may have the same name."""
    from npgpt.binding.quantised_folder import read_manifest
    from npgpt.checkpoints.hub import parse_id

    ours, theirs = parse_id(model), parse_id(entry.source.partition("+")[0])  # without its adapter
    if not (ours and theirs and ours.repository == theirs.repository and ours.tag in ("", theirs.tag)):
        return False
    is_inside = not ours.path or f"{theirs.path}/".startswith(f"{ours.path}/")
    return is_inside and bool(read_manifest(entry.folder).get("commit"))
