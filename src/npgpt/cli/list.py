"""npgpt list"""

import click

from npgpt.cli.options import json_option
from npgpt.cli.terminal import note, print_json, write


@click.command("list")
@json_option
def command(as_json: bool) -> None:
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
