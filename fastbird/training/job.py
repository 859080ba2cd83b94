"""What to train: the options of `train` and `profile`, resolved against a shard set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fastbird.errors import FastbirdError
from fastbird.feed.plan import CropPlan
from fastbird.folders import PathLike
from fastbird.network.backbones import timm_name
from fastbird.recipe.load import load_recipe
from fastbird.recipe.schema import Recipe
from fastbird.shards.shardset import FOLDS, ShardSet


@dataclass(frozen=True, kw_only=True)
class Options:
    recipe: PathLike | Recipe = "sumix"
    overrides: Mapping[str, Any] = field(default_factory=dict)  # as in {"update.lr": 3e-4}
    # These four override the recipe too.
    arch: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    pretrained: bool | None = None

    weights: PathLike | None = None  # a local copy of the ImageNet weights
    fold: int | None = 0  # held out for validation; None trains on everything
    seed: int = 0

    device: str = "auto"
    loader: str = "auto"
    threads: int | None = None  # that read and decode
    micro_batch: int | None = None  # by default, chosen from the memory at hand
    compile: bool | None = None  # by default, for long runs on CUDA


class Job:
    def __init__(self, data: PathLike | None, options: Options) -> None:
        shorthands = {
            "network.arch": options.arch,
            "network.pretrained": options.pretrained,
            "epochs": options.epochs,
            "batch_size": options.batch_size,
        }
        given = {key: value for key, value in shorthands.items() if value is not None}
        self.options = options
        self.recipe = load_recipe(options.recipe, {**options.overrides, **given})
        self.weights = Path(options.weights) if options.weights else None
        self.data = ShardSet.find(data)
        self._check()

        held_out = self.data.index["fold"].eq_missing(options.fold).to_numpy()
        self.validation, training = np.flatnonzero(held_out), np.flatnonzero(~held_out)
        self.samples = self.data.index["samples"].to_numpy()
        self.plan = CropPlan(
            training, self.samples, self.recipe.window_samples, self.recipe.batch_size, options.seed
        )
        self.steps = self.plan.steps_for(self.recipe.epochs)

    def _check(self) -> None:
        options, rate = self.options, self.data.manifest.sample_rate
        timm_name(self.recipe.network.arch)
        if options.fold is not None and options.fold not in range(FOLDS):
            raise FastbirdError(f"--fold must be from 0 to {FOLDS - 1}, or none.")
        if options.seed < 0:
            raise FastbirdError("--seed must not be negative.")
        if options.threads is not None and options.threads < 1:
            raise FastbirdError("--threads must be at least 1.")
        if self.weights and not self.weights.is_file():
            raise FastbirdError(f"--weights {self.weights} is not a file.")
        if self.weights and not self.recipe.network.pretrained:
            raise FastbirdError("--weights and --no-pretrained contradict each other. Give one.")
        if rate != self.recipe.frontend.sample_rate:
            raise FastbirdError(
                f"{self.data.path} is at {rate} Hz and the recipe at {self.recipe.frontend.sample_rate} Hz. "
                f"Add --set frontend.sample_rate={rate}."
            )
