"""What to train: the options of `train` and `profile`, resolved against a shard set."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

import fastbird
from fastbird.errors import FastbirdError
from fastbird.feed.plan import CropPlan
from fastbird.folders import PathLike, file_sha256
from fastbird.network.backbones import timm_name
from fastbird.recipe.load import load_recipe
from fastbird.recipe.schema import Recipe
from fastbird.shards.shardset import FOLDS, ShardSet
from fastbird.training.run import Identity, Run, RunManifest
from fastbird.training.teacher import require_fit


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
    teacher: PathLike | None = None  # a finished run, for the distilling recipes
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
        self.teacher = Run(options.teacher) if options.teacher else None
        self._check()

        held_out = self.data.index["fold"].eq_missing(options.fold).to_numpy()
        hashes = self.data.index["audio_hash"]
        self.learnt = set(hashes.filter(~held_out)) | (self.teacher.learnt if self.teacher else set())
        leaked = held_out & hashes.is_in(list(self.learnt)).to_numpy()
        self.validation, training = np.flatnonzero(held_out & ~leaked), np.flatnonzero(~held_out)
        self.leaked = int(leaked.sum())
        self.samples = self.data.index["samples"].to_numpy()
        self.plan = CropPlan(
            training, self.samples, self.recipe.window_samples, self.recipe.batch_size, options.seed
        )
        self.steps = self.plan.steps_for(self.recipe.epochs)

    @cached_property
    def identity(self) -> Identity:
        return Identity(
            recipe=self.recipe,
            data=self.data.fingerprint,
            fold=self.options.fold,
            seed=self.options.seed,
            weights=file_sha256(self.weights) if self.weights else None,
            teacher=self.teacher.weights_sha256 if self.teacher else None,
        )

    def manifest(self, folder: Path, micro_batch: int) -> RunManifest:
        versions = {library.__name__: str(library.__version__) for library in (fastbird, torch, timm)}
        return RunManifest(
            identity=self.identity,
            classes=self.data.classes,
            data_path=os.path.relpath(self.data.path.resolve(), folder.resolve()),
            micro_batch=micro_batch,
            steps=self.steps,
            versions={"python": platform.python_version()} | versions,
        )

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
        if self.recipe.needs_teacher and not self.teacher:
            raise FastbirdError("This recipe distils. Name a finished run with --teacher.")
        if self.teacher:
            if not self.recipe.needs_teacher:
                raise FastbirdError("This recipe has no use for --teacher. Add --recipe sumix-distill.")
            require_fit(self.teacher, self.recipe, self.data.classes)
        if rate != self.recipe.frontend.sample_rate:
            raise FastbirdError(
                f"{self.data.path} is at {rate} Hz and the recipe at {self.recipe.frontend.sample_rate} Hz. "
                f"Add --set frontend.sample_rate={rate}."
            )
