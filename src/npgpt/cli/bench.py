"""npgpt bench"""

import time
from typing import Any

import click

from npgpt.cli.options import open_model, shared_options
from npgpt.cli.terminal import print_json, show_progress, write
from npgpt.system.host import MAX_THREADS

_COUNT = click.IntRange(1)


def _thread_counts(value: str) -> list[int]:
    return [click.IntRange(1, MAX_THREADS)(each) for each in value.split(",")]


@click.command("bench")
@click.option("--prompt-tokens", type=_COUNT, default=512, show_default=True, help="For prefill.")
@click.option("--max-tokens", type=_COUNT, default=64, show_default=True, help="For decode.")
@click.option("--sequences", type=click.IntRange(1, 64), default=1, show_default=True, help="That decode together.")
@click.option("--repeats", type=_COUNT, default=3, show_default=True)
@click.option("--profile", is_flag=True, help="Add time by operation, and the shares of this machine's limits.")
@shared_options("model", "loading", "json", threads={"type": _thread_counts, "metavar": "N[,N...]"})
def command(threads: list[int] | None, profile: bool, as_json: bool, **flags: Any) -> None:
    """Measure speed and memory on this machine, with speculation off. --threads 1,2,4 gives a row for each count."""
    from npgpt.evaluation.benchmark import measure

    is_sweep = len(threads or ()) > 1
    if (profile or is_sweep) and flags["backend"] != "native":
        raise click.UsageError(f"{'--profile' if profile else 'a list of --threads'} needs the native backend")
    if profile and is_sweep:
        raise click.UsageError("--profile takes one count of --threads")
    sizes = {name: flags[name] for name in ("prompt_tokens", "max_tokens", "sequences", "repeats")}
    reports = []
    for count in threads or [0]:
        start = time.perf_counter()
        with open_model(flags | {"threads": count or None, "speculate": False}) as model:
            report: dict[str, Any] = {"model": model.info.name, "precision": model.info.precision}
            if model.info.kernel_set:
                report |= {"kernels": model.info.kernel_set, "threads": model.info.threads}
            report["load_s"] = time.perf_counter() - start
            reports.append(report | measure(model, profile=profile, progress=show_progress(), **sizes))
        del model  # else its weights would count in the next row's peak
    if as_json:
        print_json({"rows": reports} if is_sweep else reports[0])
    else:
        write(_as_table(reports) if is_sweep else _as_text(reports[0]))


def _as_table(reports: list[dict[str, Any]]) -> str:
    """What the runs have in common, then each one's rates, with their multiples of the first one's."""
    rates = [name for name in reports[0] if name.endswith("_tokens_per_s")]
    common = {name: value for name, value in reports[-1].items() if name not in ("threads", "load_s", *rates)}
    lines = ["threads" + "".join(f"{_label(name):>26}" for name in rates)]
    for report in reports:
        cells = (f"{report[name]:18.2f}{report[name] / reports[0][name]:7.2f}x" for name in rates)
        lines.append(f"{report['threads']:>7}{''.join(cells)}")
    return "\n".join([_as_text(common), *lines, ""])


def _label(name: str) -> str:
    return name.replace("_per_s", "/s").replace("_", " ")


def _as_text(report: dict[str, Any]) -> str:
    steps = report.pop("ms_by_operation", {})
    lines = [
        f"{_label(name):<28}{f'{value:.2f}' if isinstance(value, float) else value}" for name, value in report.items()
    ]
    for name, times in steps.items():
        lines += ["", f"{f'one {name} step':<66}{sum(times.values()):9.3f} ms"]
        lines += [
            f"  {label:<64}{ms:9.3f} ms {ms / sum(times.values()):6.1%}"
            for label, ms in sorted(times.items(), key=lambda each: -each[1])
        ]
    return "\n".join(lines) + "\n"
