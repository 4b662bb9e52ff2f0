"""The Prometheus metrics."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from npgpt.errors import Unavailable
from npgpt.model import Model
from npgpt.server.admission import Admission
from npgpt.server.served import Served
from npgpt.server.table import ModelTable
from npgpt.server.uploads import Uploads

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

# A figure of each model -> its metric. From "running" on, they are fields of its engine's statistics.
_BY_MODEL = {
    "loaded": (GaugeMetricFamily, "npgpt_model_loaded", "1 while it is loaded"),
    "loads": (CounterMetricFamily, "npgpt_model_loads", "Times that it was loaded"),
    "hit_rate": (GaugeMetricFamily, "npgpt_prefix_hit_rate", "The share of all prompt tokens that was cached"),
    "running": (GaugeMetricFamily, "npgpt_sequences_running", "Sequences in the batch"),
    "waiting": (GaugeMetricFamily, "npgpt_sequences_waiting", "Sequences that wait for room in the batch or the cache"),
    "pages": (GaugeMetricFamily, "npgpt_kv_pages", "Pages in the KV cache's budget"),
    "pages_used": (GaugeMetricFamily, "npgpt_kv_pages_used", "Pages that running sequences hold"),
    "pages_cached": (GaugeMetricFamily, "npgpt_kv_pages_cached", "Pages kept only as reusable prefixes"),
    "prompt_tokens": (CounterMetricFamily, "npgpt_prompt_tokens", "Prompt tokens"),
    "cached_tokens": (CounterMetricFamily, "npgpt_cached_tokens", "Prompt tokens found in the cache"),
    "disk_tokens": (CounterMetricFamily, "npgpt_disk_tokens", "Cached tokens that came from --prefix-dir"),
    "generated_tokens": (CounterMetricFamily, "npgpt_generated_tokens", "Generated tokens"),
    "drafted_tokens": (CounterMetricFamily, "npgpt_drafted_tokens", "Guesses that speculation checked"),
    "accepted_tokens": (CounterMetricFamily, "npgpt_accepted_tokens", "Guesses that were right"),
    "steps": (CounterMetricFamily, "npgpt_steps", "Passes through the model"),
}


class Metrics(Collector):
    """The engine's figures are read when they are asked for, so a token costs nothing here."""

    def __init__(self, table: ModelTable, admission: Admission, uploads: Uploads) -> None:
        self._table = table
        self._admission = admission
        self._uploads = uploads
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("npgpt_requests", "Finished requests", ("route", "status", "model"), registry=registry)
        histogram = partial(Histogram, buckets=_SECONDS, registry=registry)
        self.seconds = histogram("npgpt_request_seconds", "From arrival to the last byte", ("route", "model"))
        self.first_token = histogram("npgpt_first_token_seconds", "From arrival to a choice's first token", ("model",))
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("npgpt_queue_places", "Choices that count against --max-queue", self._admission.queued)
        yield GaugeMetricFamily("npgpt_body_bytes", "Bytes of the large request bodies being held", self._uploads.held)
        figures = {served.names[0]: _figures(served) for served in self._table.models}
        for field, (family, name, meaning) in _BY_MODEL.items():
            metric = family(name, meaning, labels=["model"])
            for model, values in figures.items():
                if field in values:
                    metric.add_metric([model], values[field])
            yield metric


def _figures(served: Served) -> dict[str, float]:
    model = served.model
    figures: dict[str, float] = {"loaded": model is not None, "loads": served.loads}
    if isinstance(model, Model):
        with suppress(Unavailable):  # it is being unloaded
            stats = model.runtime.engine.stats()
            figures |= stats._asdict() | {"hit_rate": stats.cached_tokens / max(1, stats.prompt_tokens)}
    return figures
