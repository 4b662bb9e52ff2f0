"""npgpt pull"""

from typing import Any

import click

from npgpt.cli.options import quant_option, source_options, threads_option
from npgpt.cli.terminal import note, show_progress


@click.command("pull")
@click.argument("model")
@quant_option
@source_options
@threads_option
def command(model: str, **flags: Any) -> None:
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
