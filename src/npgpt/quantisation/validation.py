"""Measures a quantised folder against its source on held-out tokens, and keeps each optional step only if it helps."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from npgpt.backends.ops import Stage, smallest_stages, weights_used
from npgpt.backends.step import Need
from npgpt.binding.published import PublishedWeights
from npgpt.binding.quantised_folder import HeldOut, map_files
from npgpt.binding.spec import ModelSpec
from npgpt.errors import BadCheckpoint
from npgpt.quantisation.calibration import run_stage, steps
from npgpt.weights.projection import Weights


class Validator:
    """Holds one stage's weights at a time, and both heads at the end."""

    def __init__(self, spec: ModelSpec, quant: str, ids: np.ndarray, exact_rows: np.ndarray, threads: int) -> None:
        """`exact_rows` are what the source's last block makes of the held-out `ids`."""
        self._architecture, self._quant, self._threads = spec.architecture, quant, threads
        self._name, self._ids, self._exact_rows = spec.name, ids, exact_rows
        head = PublishedWeights(spec, threads).read(weights_used(spec.architecture, Stage(head=True)))
        self._exact_head = replace(head, float_activations=True)

    def measure(self, files: list[Path]) -> HeldOut:
        """Compare the model that has these files for its stages."""
        architecture, x = self._architecture, self._ids
        *stages, head = smallest_stages(architecture.dims)
        for stage, file in zip(stages, files, strict=False):
            weights = map_files([file, files[-1]], self._quant, architecture, stage)  # the head has a tied embedding
            x, _ = run_stage(architecture, stage, weights, x, self._threads)
        ours = self._log_probabilities(map_files(files[-1:], self._quant, architecture, head), x)
        divergence, agreed = 0.0, 0
        for log_p, log_q in zip(self._log_probabilities(self._exact_head, self._exact_rows), ours, strict=True):
            divergence += float((np.exp(log_p) * (log_p - log_q)).sum())
            agreed += int(log_p.argmax() == log_q.argmax())
        return HeldOut(self._ids.size, max(divergence / self._ids.size, 0.0), agreed / self._ids.size)

    def _log_probabilities(self, weights: Weights, x: np.ndarray) -> Iterator[np.ndarray]:
        for output in steps(self._architecture, Stage(head=True), weights, x, self._threads, Need.LOGITS):
            assert output.logits is not None
            for logits in output.logits:
                shifted = logits - logits.max()
                yield shifted - np.log(np.exp(shifted).sum())

    def choose(self, files: list[Path], options: Mapping[str, Mapping[Path, Path]]) -> tuple[list[str], HeldOut]:
        """Try each optional step, which swaps some files for others, on top of those that were kept before it."""
        kept, best = [], self.measure(files)
        for step, swaps in options.items():
            trial = [swaps.get(file, file) for file in files]
            if swaps and (held_out := self.measure(trial)).kl < best.kl:
                files, best = trial, held_out
                kept.append(step)
        if not math.isfinite(best.kl):
            raise BadCheckpoint(f"can't quantise {self._name} to {self._quant}: its logits overflow")
        return kept, best
