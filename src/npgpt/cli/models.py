"""npgpt pull, list, remove and cache: the models that this machine keeps."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from npgpt.cli.options import shared_options
from npgpt.cli.terminal import note, print_json, show_progress, warn, write
from npgpt.errors import InvalidRequest, NpgptError

if TYPE_CHECKING:
    from npgpt.quantisation.cache import CacheEntry

group = click.Group()


@group.command("pull")
@click.argument("model")
@shared_options("quant", "source", "threads")
def _pull(model: str, **flags: Any) -> None:
    """Download MODEL, so that it runs offline. With --quant, quantise it too."""
    from npgpt.backends.ops import Stage
    from npgpt.binding.spec import open_spec
    from npgpt.loading.load import load_weights
    from npgpt.loading.options import LoadOptions

    options = LoadOptions(model, progress=show_progress(), **flags)
    spec = open_spec(model, options.revision, options.nibble_order, options.adapter)
    spec.tensors(options.progress)
    if options.quant:
        load_weights(spec, options, Stage.whole(spec.architecture.dims))
    note(f"{model} is ready{f' in {options.quant}' if options.quant else ''}; its files are in {spec.source.folder}")


@group.command("list")
@shared_options("json")
def _list(as_json: bool) -> None:
    """List the downloaded models that npgpt can run."""
    from npgpt.binding.downloaded import downloaded_models
    from npgpt.binding.memory import in_units
    from npgpt.checkpoints.hub import cache_root

    models = downloaded_models()
    if as_json:
        print_json({"models": [model._asdict() for model in models]})
        return
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        revision = f"  --revision {model.revision}" if model.revision else ""
        write(f"{model.name:<{width}}  {in_units(model.bytes):>9}  {model.family}{revision}\n")
    note(f"{in_units(sum(model.bytes for model in models))} in {cache_root()}; `npgpt pull MODEL` downloads more")


@group.command("remove")
@click.argument("model")
@click.option("-y", "--yes", is_flag=True, help="Don't ask.")
def _remove(model: str, yes: bool) -> None:
    """Delete a downloaded model, and its quantised copies, after asking."""
    from npgpt.binding.memory import in_units
    from npgpt.checkpoints.hub import plan_removal
    from npgpt.quantisation import cache

    plan = plan_removal(model)
    paths = sorted({*plan.repos, *plan.files})
    copies = [entry for entry in cache.entries() if _is_copy(entry, model, paths)]
    write(f"This deletes {in_units(plan.expected_freed_size)} from the Hub's cache, which other programs share:\n")
    write("".join(f"  {path}\n" for path in paths))
    for copy in copies:
        write(f"It also deletes npgpt's {copy.precision} copy, of {in_units(copy.bytes)}:\n  {copy.folder}\n")
    if not (yes or click.confirm("Delete?", err=True)):
        raise NpgptError("nothing was deleted")
    plan.execute()
    _remove_entries(copies)
    if left := [path for path in paths if path.exists()]:  # the Hub's client only logs a failure
        raise NpgptError(f"could not delete all of {left[0]}: check its permissions")
    note(f"removed {model}")


@group.command("cache")
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.argument("model", required=False)
@shared_options("json")
def _cache(action: str, model: str | None, as_json: bool) -> None:
    """List or clear the models that --quant has quantised.

    MODEL narrows it to the entries listed under that name.
    """
    from npgpt.binding.memory import in_units
    from npgpt.quantisation import cache

    entries = [entry for entry in cache.entries() if model in (None, entry.source)]
    if action == "clear":
        if model is not None and not entries:
            raise InvalidRequest(f"the cache has no entry named {model!r:.200}; `npgpt cache list` shows the names")
        entries = _remove_entries(entries)
    if as_json:
        print_json({"entries": [entry._asdict() | {"folder": str(entry.folder)} for entry in entries]})
        return
    for entry in entries:
        write(f"{entry.folder.name}  {entry.precision}  {in_units(entry.bytes):>9}  {entry.source}\n")
    size, where = in_units(sum(entry.bytes for entry in entries)), cache.cache_folder()
    note(f"removed {size} from {where}" if action == "clear" else f"{size} in {where}")


def _is_copy(entry: "CacheEntry", model: str, deleted: list[Path]) -> bool:
    """Whether an entry was made from these files of `model`, by whichever name: a tag, a path or the repository's."""
    from npgpt.binding.quantised_folder import read_manifest
    from npgpt.checkpoints.hub import parse_id, plan_removal
    from npgpt.checkpoints.store import choose_weights

    source = entry.source.partition("+")[0]  # without its adapter
    ours, theirs = parse_id(model), parse_id(source)
    if not (ours and theirs and ours.repository == theirs.repository):
        return False
    if not (commit := read_manifest(entry.folder).get("commit")):  # a local folder of the same name
        return False
    if not (ours.path or ours.tag):
        return True
    with suppress(InvalidRequest, OSError):  # its files have gone already
        plan = plan_removal(source)
        snapshots = (repository / "snapshots" / commit for repository in plan.repos)
        weights = plan.files or {each / name for each in snapshots for name in choose_weights(os.listdir(each))}
        return not weights.isdisjoint(deleted)
    return False


def _remove_entries(entries: "list[CacheEntry]") -> "list[CacheEntry]":
    """Delete quantised models, and return those that are gone."""
    from npgpt.quantisation import cache

    in_use = [entry for entry in entries if not cache.remove(entry)]
    for entry in in_use:
        warn(f"kept {entry.folder.name} ({entry.source}), which another process is using")
    cache.remove_leftovers()
    return [entry for entry in entries if entry not in in_use]
