"""npgpt quantize"""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from npgpt.cli.options import refuse_unused, shared_options
from npgpt.cli.terminal import print_json, show_progress, warn, write

_PATH = click.Path(path_type=Path)
_POOR_KL = 0.1  # which costs about 10% in perplexity


@click.command("quantize")
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", type=_PATH, help="The folder to write.")
@click.option("--quant", type=click.Choice(["int8", "int4"]), default="int4", show_default=True)
@click.option("--fast", is_flag=True, help="Use the quick method, as loading with --quant does.")
@click.option("--calibration", metavar="FILE", type=_PATH, help="Text like that which you will use.")
@shared_options("encoding", "source", "threads", "json")
def command(model: str, output: Path, quant: str, fast: bool, calibration: Path | None, **flags: Any) -> None:
    """Write a quantised folder, which loads at once, and say how near it is to MODEL.

    If it is stopped, the same command goes on from the last finished layer.
    """
    from npgpt.binding.memory import in_units
    from npgpt.binding.quantised_folder import cache_check, read_held_out, read_manifest
    from npgpt.binding.spec import open_spec
    from npgpt.quantisation.folder import quantise_to
    from npgpt.quantisation.recipe import Recipe
    from npgpt.system.host import default_threads

    if calibration is None:
        refuse_unused(["encoding"], "without --calibration")
    start = time.perf_counter()
    spec = open_spec(model, flags["revision"], flags["nibble_order"], flags["adapter"])
    recipe = Recipe(quant, not fast, calibration)
    quantise_to(spec, recipe, output, flags["threads"] or default_threads(), show_progress(), flags["encoding"])
    seconds = time.perf_counter() - start
    size = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())
    held_out, check = read_held_out(output), cache_check(read_manifest(output))
    if flags["as_json"]:
        result = {"folder": str(output), "precision": quant, "bytes": size, "seconds": seconds}
        print_json(result | {"held_out": held_out and held_out._asdict(), "int8_cache": check and asdict(check)})
    else:
        write(f"{output}: {quant}, {in_units(size)}, in {seconds:.0f} s\n")
        write(f"{held_out or 'KL not measured: that needs a head, and a tokenizer that reads text'}\n")
        write(f"{check}\n" if check else "")
    if held_out and held_out.loss > _POOR_KL and quant == "int4":
        warn(f"INT4 changes this model's predictions a lot: try {'leaving out --fast, or ' * fast}--quant int8")
