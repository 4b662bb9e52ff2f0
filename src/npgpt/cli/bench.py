"""npgpt bench"""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, Any, cast

import click

from npgpt.cli.options import json_option, model_options, open_model
from npgpt.cli.terminal import print_json, show_progress, write
from npgpt.errors import InvalidRequest
from npgpt.system.host import MAX_THREADS, peak_memory
from npgpt.system.progress import progress_bar

if TYPE_CHECKING:
    from npgpt.backends.native.backend import NativeBackend
    from npgpt.model import Model

_COUNT = click.IntRange(1)
_SHORT_PROMPT = 16


class _ThreadCounts(click.ParamType):  # type: ignore[type-arg]  # older clicks can't subscript it
    name = "N[,N...]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        return [click.IntRange(1, MAX_THREADS).convert(each, param, ctx) for each in value.split(",")]


@click.command("bench")
@click.option("--prompt-tokens", type=_COUNT, default=512, show_default=True, help="For prefill.")
@click.option("--max-tokens", type=_COUNT, default=64, show_default=True, help="For decode.")
@click.option("--sequences", type=click.IntRange(1, 64), default=1, show_default=True, help="That decode together.")
@click.option("--repeats", type=_COUNT, default=3, show_default=True)
@click.option("--profile", is_flag=True, help="Add time by operation, and the shares of this machine's limits.")
@model_options
@json_option
def command(threads: list[int] | None, profile: bool, as_json: bool, **flags: Any) -> None:
    """Measure speed and memory on this machine, with speculation off. --threads 1,2,4 gives a row for each count."""
    is_sweep = len(threads or ()) > 1
    if (profile or is_sweep) and flags["backend"] != "native":
        raise click.UsageError(f"{'--profile' if profile else 'a list of --threads'} needs the native backend")
    if profile and is_sweep:
        raise click.UsageError("--profile takes one count of --threads")
    reports = [_measure(profile=profile, threads=count or None, **flags) for count in threads or [0]]
    if as_json:
        print_json({"rows": reports} if is_sweep else reports[0])
    else:
        write(_as_table(reports) if is_sweep else _as_text(reports[0]))


next(each for each in command.params if each.name == "threads").type = _ThreadCounts()


def _measure(
    prompt_tokens: int, max_tokens: int, sequences: int, repeats: int, profile: bool, **flags: Any
) -> dict[str, Any]:
    from npgpt.evaluation import benchmark

    start = time.perf_counter()
    with open_model(flags | {"speculate": False}) as model:
        info = model.info
        report: dict[str, Any] = {"model": info.name, "precision": info.precision}
        if info.kernel_set:
            report |= {"kernels": info.kernel_set, "threads": info.threads}
        report["load_s"] = time.perf_counter() - start
        short = min(_SHORT_PROMPT, info.context_length // 2)
        prompt, tokens = min(prompt_tokens, info.context_length - 1), min(max_tokens, info.context_length - short - 1)
        if not tokens:
            raise InvalidRequest(f"a context of {info.context_length} tokens is too short to time")
        benchmark.check_room(model, sequences, short + 1 + tokens)
        workloads: dict[str, Callable[[], float]] = {
            "prefill": lambda: benchmark.prefill_rate(model, prompt),
            "decode": lambda: benchmark.decode_rate(benchmark.started(model, sequences, short, tokens), tokens),
            "sampled_decode": lambda: benchmark.decode_rate(
                benchmark.started(model, sequences, short, tokens, False), tokens
            ),
        }
        benchmark.prefill_rate(model, short)  # brings mapped weights into memory
        rates: dict[str, list[float]] = {name: [] for name in workloads}
        with progress_bar(show_progress(), "Timing", repeats * len(workloads), "run") as advance:
            for name in list(workloads) * repeats:
                rates[name].append(workloads[name]())
                advance(1)
        report |= {"prompt_tokens": prompt, "decoded_tokens": tokens, "sequences": sequences}
        report |= {f"{name}_tokens_per_s": median(each) for name, each in rates.items()}
        report["weights_mb"] = model.runtime.engine.backend.weight_bytes / 1e6
        report["peak_memory_mb"] = peak_memory() / 1e6
        if profile:
            report |= _shares(model, workloads, sequences, repeats)
            report["ms_by_operation"] = _time_operations(model, prompt, short + tokens // 2, sequences)
    return report


def _shares(
    model: "Model", workloads: dict[str, Callable[[], float]], sequences: int, repeats: int
) -> dict[str, float]:
    """Compare decode with the memory's bandwidth, and prefill with the CPU's peak, measured just before and after."""
    from npgpt.backends.native.profile import MachineLimits

    backend = cast("NativeBackend", model.runtime.engine.backend)
    limits, calls = MachineLimits(backend), backend.plan.calls

    def compare(limit: Callable[[], float], workload: str, each_token: float) -> tuple[float, float, float]:
        bounds, rates = [limit()], []
        for _ in range(max(repeats, 5)):
            rates.append(workloads[workload]() * each_token)
            bounds.append(limit())
        shares = [2 * rate / (before + after) for rate, (before, after) in zip(rates, pairwise(bounds), strict=True)]
        return median(bounds) / 1e9, median(rates) / 1e9, median(shares)

    decode = compare(limits.bandwidth, "decode", sum(call.weight_bytes for call in calls) / sequences)
    prefill = compare(limits.peak, "prefill", backend.prefill_work)
    names = "memory_bandwidth_gb_per_s", "decode_gb_per_s", "decode_share_of_bandwidth"
    prefill_names = "peak_gmacs_per_s", "prefill_gmacs_per_s", "prefill_share_of_peak"
    return dict(zip((*names, *prefill_names), (*decode, *prefill), strict=True))


def _time_operations(model: "Model", prompt: int, slot: int, sequences: int) -> dict[str, dict[str, float]]:
    """Time each operation of a step, in milliseconds. This spoils the KV cache, so it comes last."""
    from npgpt.backends.cache_layout import PAGE, RECURRENT
    from npgpt.backends.native.profile import seconds_by_operation
    from npgpt.backends.step import MAX_ROWS, Span, State

    backend = cast("NativeBackend", model.runtime.engine.backend)
    rows = min(prompt, MAX_ROWS)

    def span(sequence: int, start: int, tokens: int) -> Span:
        count = (start + tokens) // PAGE + 1
        pages = range(sequence * count, (sequence + 1) * count)
        tables = [[page % group.pages for page in pages] for group in backend.groups if group.kind != RECURRENT]
        state = State(2 * sequence, 2 * sequence + 1) if len(tables) < len(backend.groups) else None
        return Span([1] * tokens, start, start, tables, 1, state=state)

    decode, prefill = [span(n, slot, 1) for n in range(sequences)], [span(0, prompt - rows, rows)]
    return {
        name: {label: 1e3 * seconds for label, seconds in seconds_by_operation(backend, *step).items()}
        for name, step in {"decode": (decode, 15), "prefill": (prefill, 3)}.items()
    }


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
