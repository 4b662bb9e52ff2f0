"""Measures a quantised folder against its source on held-out tokens, and keeps each optional step only if it helps."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from npgpt.backends.native.team import Team
from npgpt.backends.ops import Stage, smallest_stages
from npgpt.backends.stages import weights_used
from npgpt.binding.heads import read_head
from npgpt.binding.published import PublishedWeights
from npgpt.binding.quantised_folder import HeldOut, HeldOutVectors, map_files
from npgpt.binding.spec import ModelSpec
from npgpt.errors import BadCheckpoint, NpgptError
from npgpt.quantisation.calibration import compare_predictions, compare_vectors, log_probabilities, run_stage
from npgpt.quantisation.layerwise import Progress
from npgpt.system.files import atomic_write, read_json


class Validator:
    """Holds one stage's weights at a time, and both heads at the end."""

    def __init__(self, spec: ModelSpec, quant: str, ids: np.ndarray, end: Progress, team: Team) -> None:
        """`end` has what the source's last block makes of the held-out `ids`, and decides the default KV cache."""
        self._architecture, self._quant, self._team = spec.architecture, quant, team
        self._name, self._ids, self._end = spec.name, ids, end
        head = PublishedWeights(spec, team.threads).read(weights_used(spec.architecture, Stage(head=True)))
        self._exact_head = replace(head, float_activations=True)
        self._pooled = slice(None if spec.architecture.dims.causal or not _pools_first_token(spec) else 1)

    def _measure(self, files: list[Path]) -> HeldOut | HeldOutVectors:
        """Compare the model that has these files for its stages."""
        architecture, x = self._architecture, self._ids
        *stages, head = smallest_stages(architecture.dims)
        for stage, file in zip(stages, files, strict=False):
            weights = map_files([file, files[-1]], self._quant, architecture, stage)  # the head has a tied embedding
            weights.cache_check = self._end.cache_check
            x, _ = run_stage(architecture, stage, weights, x, self._team)
        both = (self._exact_head, self._end.held_out), (map_files(files[-1:], self._quant, architecture, head), x)
        if architecture.dims.causal:
            return compare_predictions(*(log_probabilities(architecture, *each, self._team) for each in both))
        return compare_vectors(*(run_stage(architecture, head, *each, self._team)[0][:, self._pooled] for each in both))

    def keep_best(self, files: list[Path]) -> Mapping[str, Any]:
        """Put the alternatives that help in their stages' places. Returns what the manifest says of that."""
        swaps = {
            step: {file: alternative_file(file) for file in own if alternative_file(file).exists()}
            for step, own in {"refit": files[:-1], "tied_gptq": files[-1:]}.items()
        }
        choice_file = files[0].with_name(".choice.json")  # once a file has moved, the choice can't be made again
        if not choice_file.exists():
            choice = self._choose(files, swaps)
            with atomic_write(choice_file) as saved:
                saved.write(json.dumps(choice).encode())
        choice = read_json(choice_file)
        for step in choice["optional_steps"]:
            for file, alternative in swaps[step].items():
                alternative.replace(file)
        return choice

    def _choose(self, files: list[Path], options: Mapping[str, Mapping[Path, Path]]) -> Mapping[str, Any]:
        """Try each optional step, which swaps some files for others, on top of those that were kept before it."""
        kept, best = [], self._measure(files)
        for step, swaps in options.items():
            trial = [swaps.get(file, file) for file in files]
            if swaps and (held_out := self._measure(trial)).loss < best.loss:
                files, best = trial, held_out
                kept.append(step)
        if not math.isfinite(best.loss):
            raise BadCheckpoint(f"can't quantise {self._name} to {self._quant}: its outputs overflow")
        return {"optional_steps": kept, "held_out": best._asdict()}


def alternative_file(file: Path) -> Path:
    """Where a stage waits as an optional step made it."""
    return file.with_name(f".{file.name}")


def _pools_first_token(spec: ModelSpec) -> bool:
    for task in "embed", "classify":
        with suppress(NpgptError):  # it is not made for that
            return read_head(spec, task).modes == ("cls",)
    return False
