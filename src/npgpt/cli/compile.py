"""npgpt compile"""

import click

from npgpt.cli.terminal import note, show_progress, write
from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.progress import reporting


def _note_progress(what: str, done: int, total: int) -> None:
    if done % 10 == 0 or done == total:
        note(f"{what}: {done} of {total}")


@click.command("compile")
@click.option("--isa", "names", multiple=True, metavar="NAME", help="Only this kernel set. May be repeated.")
def command(names: tuple[str, ...]) -> None:
    """Compile every kernel set for this architecture ahead of time.

    The code goes under NUMBA_CACHE_DIR if that is set. A copy of it serves any CPU of this architecture.
    """
    from npgpt.kernels import library
    from npgpt.kernels.registry import VARIANTS
    from npgpt.kernels.sets import machine_sets

    sets = machine_sets()
    if unknown := set(names) - set(sets):
        raise InvalidRequest(f"no kernel set {min(unknown)!r} for this architecture; there are: {', '.join(sets)}")
    chosen, folder = [sets[name] for name in dict.fromkeys(names or sets)], library.cache_folder()
    unwritable = NpgptError(f"can't write to {folder}; set NUMBA_CACHE_DIR to a writable folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable from error
    with reporting(None if show_progress() else _note_progress):
        for each in chosen:
            library.machine_code(each, list(VARIANTS), show_progress())
    if not all(library.read_cached(each, name) for each in chosen for name in VARIANTS):
        raise unwritable
    write(f"{', '.join(each.name for each in chosen)}: {len(VARIANTS)} kernels each, in {folder}\n")
