"""What to train: the options of `train` and `profile`, resolved against their shard sets."""

import hashlib
import logging
import os
import platform
from collections.abc import Collection
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import timm
import torch

import fastbird
from fastbird.errors import FastbirdError, some
from fastbird.feed.sources import Sources
from fastbird.files.folders import MANIFEST, PathLike, as_list, file_sha256
from fastbird.files.runs import each_run, folds_in
from fastbird.labels.folder_names import is_review
from fastbird.models.run import OWN_CODE, OWN_STATE, TAXONOMY, Identity, Run, RunManifest, checksum_of_weights
from fastbird.network.classifier import check_arch
from fastbird.shards.provenance import were_learnt
from fastbird.shards.shardset import ShardSet
from fastbird.training.identity import checksums_of
from fastbird.training.options import Options
from fastbird.training.resolving import likest_teacher, resolved_recipe, seconds_asked_for
from fastbird.training.teacher import require_fit

if TYPE_CHECKING:
    from fastbird.models.embedder import Embedder

log = logging.getLogger(__name__)

# Any option that is in neither set joins a run's identity by itself, so a new one cannot return an old result.
_ONLY_HOW_IT_RUNS = {"device", "loader", "threads", "micro_batch", "fused", "compile", "cuda_graphs"}
_IDENTIFIED_APART = {
    "recipe", "overrides", "arch", "epochs", "batch_size", "pretrained", "window", "band", "embedder", "embedder_rate",
    "weights", "init", "teacher", "extra", "noise",
    "unlabelled", "validate", "tables", "fold", "seed", "encoder", "waveform", "spectrogram", "loss",
}  # fmt: skip


class Job:
    def __init__(self, data: PathLike | None, options: Options, begun_on: Collection[str] = ()) -> None:
        """Of a shard set that has grown, the version with a fingerprint in `begun_on` is taken."""
        if options.fold == "all":
            raise FastbirdError("--fold all is for train. Name one fold.")
        self.options = options
        self.fold = options.fold
        self.weights = Path(options.weights) if options.weights else None
        self.init = Run.find(self._own_fold(options.init), options.encoder) if options.init else None
        named = as_list(options.teacher or ())
        if files := [path for path in map(Path, named) if path.is_file()]:
            raise FastbirdError(f"--teacher takes a run. To learn from {files[0]}, give it to annotate --model.")
        teachers = each_run(named) if self.fold is None else map(self._own_fold, named)
        self.teachers = [Run.find(run) for run in teachers]
        # Its weights will change, and this run could then not resume.
        if unfinished := [run.path for run in (self.init, *self.teachers) if run and not run.is_finished]:
            raise FastbirdError(f"--init and --teacher take no unfinished run. Finish {some(unfinished)} first.")
        self.data = ShardSet.find(data).as_of(begun_on)
        self.embedder = self._embedder()
        self.recipe = resolved_recipe(options, self.data, self.init, self.teachers, self.embedder)
        from_teacher = likest_teacher(self.recipe, self.teachers) if self.recipe.network.from_teacher else None
        self.start = self.init or from_teacher  # whose weights it starts from
        self._check()
        extra = [self._extra_set(path).as_of(begun_on) for path in as_list(options.extra)]
        noise, unlabelled, validate = (
            None if path is None else ShardSet.find(path).as_of(begun_on)
            for path in (options.noise, options.unlabelled, options.validate)
        )
        tables = options.tables and self._own_fold(options.tables)
        self.sources = Sources(self.recipe, self.data, self.fold, extra, noise, unlabelled, tables, validate)
        self.classes = self.sources.classes
        if self.init and (dropped := [name for name in self.init.classes if name not in self.classes]):
            log.warning(
                f"Dropping {len(dropped)} of the {len(self.init.classes)} classes of {self.init.path}, which "
                f"{self.data.path} lacks: {some(dropped)}. To keep them, give its set as --data, and this as --extra"
            )
        for teacher in self.teachers:
            require_fit(teacher, self.classes)

        self.learnt = self.sources.learnt.union(*(run.learnt for run in (self.init, *self.teachers) if run))
        held_out = self.sources.held_out & (self.sources.pool.set_of == self.sources.validation_set)
        leaked = were_learnt(self.sources.pool.index.filter(held_out), self.learnt)
        self.validation = np.flatnonzero(held_out)[~leaked]
        self.leaked = int(leaked.sum())
        self.plan = self.sources.plan(options.seed)
        self.steps = self.plan.steps_for(self.recipe.epochs)

    def ends_epoch(self, steps_done: int) -> bool:
        return self.plan.epochs_after(steps_done) > self.plan.epochs_after(steps_done - 1)

    @cached_property
    def identity(self) -> Identity:
        options = self.options
        inputs = self.sources.checksums | {
            "weights": self.weights and file_sha256(self.weights),
            "init": self.init and self.init.weights_sha256,
            "embedder": self.embedder and f"{self.embedder.source.sha256} at {self.embedder.source.sample_rate} Hz",
            "teacher": checksum_of_weights(self.teachers),
            "encoder": options.encoder and type(options.encoder).__qualname__,
        }
        for slot in ("waveform", "spectrogram", "loss"):
            inputs[f"{slot} functions"] = ", ".join(map(name_of, getattr(options, slot)))
        if parts := [
            part
            for part in (options.encoder, *options.waveform, *options.spectrogram, *options.loss)
            if part is not None
        ]:
            inputs[OWN_CODE], inputs[OWN_STATE] = checksums_of(tuple(parts))
        if self.recipe.uses("family", "order"):
            taxa = [(taxon.family, taxon.order) for taxon in self.data.manifest.taxonomy.values()]
            inputs[TAXONOMY] = hashlib.sha256(ascii(taxa).encode()).hexdigest()
        for option in fields(options):
            value = getattr(options, option.name)
            if option.name not in _IDENTIFIED_APART | _ONLY_HOW_IT_RUNS and value != option.default:
                inputs[option.name] = repr(value)
        given = {name: str(value) for name, value in inputs.items() if value}
        return Identity(recipe=self.recipe, fold=self.fold, seed=options.seed, inputs=given)

    def manifest(self, folder: Path, micro_batch: int) -> RunManifest:
        versions = {library.__name__: str(library.__version__) for library in (fastbird, torch, timm)}
        return RunManifest(
            identity=self.identity,
            classes=self.classes,
            data_path=os.path.relpath(self.data.path.resolve(), folder.resolve()),
            micro_batch=micro_batch,
            steps=self.steps,
            lowest_rate=self.sources.lowest_rate,
            embedder=self.embedder.save(folder) if self.embedder else None,
            versions={"python": platform.python_version()} | versions,
        )

    def _extra_set(self, path: PathLike) -> ShardSet:
        if (Path(path) / MANIFEST).exists() or not is_review(Path(path)):
            return ShardSet.find(path)
        from fastbird.shards.reviewed import shard_review

        return shard_review(Path(path), like=self.data)

    def _own_fold(self, path: PathLike) -> PathLike:
        """Of a folder of folds, the one that never learnt from what this run holds out."""
        if not (folds := folds_in(path)):
            return path
        if self.fold not in folds:
            raise FastbirdError(
                f"{path} has the folds {some(folds)}, and this run is of none of them. Name one inside it."
            )
        return folds[self.fold]

    def _embedder(self) -> "Embedder | None":
        options = self.options
        if not options.embedder:
            return None
        from fastbird.models.embedder import Embedder

        return Embedder.open(Path(options.embedder), options.embedder_rate, seconds_asked_for(options))

    def _check(self) -> None:
        options = self.options
        check_arch(self.recipe.network, options.encoder)
        self._check_probe()
        if options.fused and options.compile:
            raise FastbirdError("The fused pass is not compiled. Give --fused or --compile, not both.")
        if self.weights and not self.weights.is_file():
            raise FastbirdError(f"--weights {self.weights} is not a file.")
        if self.weights and (self.init or not self.recipe.network.pretrained):
            raise FastbirdError("--weights goes with neither --no-pretrained nor --init. Give one.")
        if self.recipe.needs_teacher and not self.teachers:
            raise FastbirdError("This recipe distils. Name a finished run with --teacher.")
        if self.teachers and not self.recipe.needs_teacher:
            raise FastbirdError("No term of the loss learns from --teacher.")
        if self.recipe.network.from_teacher and not self.start:
            raise FastbirdError(f"network.from_teacher needs a --teacher that is a {self.recipe.network.arch} too.")
        if self.recipe.needs_init and not self.init:
            raise FastbirdError("This recipe fine-tunes. Name a finished run with --init.")

    def _check_probe(self) -> None:
        options = self.options
        recipe = self.recipe
        seconds = self.embedder.source.seconds if self.embedder else recipe.plan.seconds
        has_mixes_on_mel = recipe.spectrogram or options.spectrogram
        for is_wrong, remedy in (
            (recipe.is_probe and not self.embedder, "This recipe needs --embedder, such as BirdNET's TFLite file."),
            (self.embedder and not recipe.is_probe, "This recipe has no use for --embedder. Add --recipe probe."),
            (options.embedder_rate and not self.embedder, "--embedder-rate goes with --embedder."),
            (abs(seconds - recipe.plan.seconds) > 1e-3, f"The embedder's window is {seconds:g} s. Set no other."),
            (
                self.init and (recipe.is_probe or self.init.recipe.is_probe),
                "A probe is fitted afresh. In place of --init, give its own --data, and the new set as --extra.",
            ),
            (
                recipe.is_probe and (options.fused or options.compile or options.micro_batch),
                "A probe takes none of --fused, --compile and --micro-batch.",
            ),
            (
                has_mixes_on_mel and (recipe.is_probe or any(run.recipe.is_probe for run in self.teachers)),
                "A probe has no spectrogram to mix. Add --set spectrogram=off.",
            ),
        ):
            if is_wrong:
                raise FastbirdError(remedy)


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
