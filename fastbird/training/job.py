"""What to train: the options of `train` and `profile`, resolved against their shard sets."""

import hashlib
import logging
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import timm
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

import fastbird
from fastbird import limits
from fastbird.batch import Transform
from fastbird.errors import FastbirdError, some
from fastbird.feed.sources import Sources
from fastbird.files.folders import PathLike, as_list, file_sha256
from fastbird.files.runs import each_run, folds_in
from fastbird.models.embedder_record import SampleRate
from fastbird.models.run import OWN_CODE, OWN_STATE, TAXONOMY, Identity, Run, RunManifest, checksum_of_weights
from fastbird.network.classifier import check_arch
from fastbird.recipe.load import differences, load_recipe, names_a_network
from fastbird.recipe.networks import CUSTOM
from fastbird.recipe.schema import Recipe
from fastbird.shards.provenance import were_learnt
from fastbird.shards.shardset import ShardSet
from fastbird.training.identity import checksums_of
from fastbird.training.losses import LossTerm
from fastbird.training.teacher import require_fit

if TYPE_CHECKING:
    from fastbird.models.embedder import Embedder

log = logging.getLogger(__name__)

_TEACHERS_WEIGHT = 2.0  # times that of the recipe's own terms
_TEACHERS_TEMPERATURE = 4.0  # so that low scores, by which a class is ranked too, are learnt as well


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `train`, `profile` and `batches`."""

    recipe: PathLike | Recipe = "sumix"
    overrides: Mapping[str, Any] | None = None  # as in {"update.lr": 3e-4}
    # These override the recipe too.
    arch: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    pretrained: bool | None = None
    window: PositiveFloat | None = None  # in seconds

    weights: PathLike | None = None  # a local copy of the ImageNet weights
    embedder: PathLike | None = None  # for a probe: BirdNET's TFLite file, or an ONNX or OpenVINO model
    embedder_rate: SampleRate | None = None  # that it takes, unless it is BirdNET
    init: PathLike | None = None  # a finished run to start from
    teacher: PathLike | Sequence[PathLike] | None = None  # runs to distil
    extra: PathLike | Sequence[PathLike] = ()  # further labelled sets, which never validate
    noise: PathLike | None = None
    unlabelled: PathLike | None = None
    validate: PathLike | None = None  # a labelled set that validates in place of the fold
    tables: PathLike | None = None  # a folder of side tables, from `annotate`
    # Held out for validation. None trains on everything, and `train` takes "all" for a run on each.
    fold: Annotated[int, Field(ge=0, lt=limits.FOLDS)] | Literal["all"] | None = 0
    seed: NonNegativeInt = 0

    # Parts of your own. The encoder replaces the backbone; the others join the end of the recipe's lists.
    encoder: nn.Module | None = None
    waveform: Sequence[Transform] = ()
    spectrogram: Sequence[Transform] = ()
    loss: Sequence[LossTerm] = ()

    device: str = "auto"
    loader: Literal["auto", "triton", "cpu", "dali"] = "auto"
    threads: PositiveInt | None = None  # that read and decode
    micro_batch: PositiveInt | None = None  # by default, chosen from the memory at hand
    fused: bool | None = None  # Triton kernels for the network and the mel; by default, where they prove faster
    compile: bool | None = None  # by default, for long runs on CUDA of a network that is not fused
    cuda_graphs: bool = True


# Any option that is in neither set joins a run's identity by itself, so a new one cannot return an old result.
_ONLY_HOW_IT_RUNS = {"device", "loader", "threads", "micro_batch", "fused", "compile", "cuda_graphs"}
_IDENTIFIED_APART = {
    "recipe", "overrides", "arch", "epochs", "batch_size", "pretrained", "window", "embedder", "embedder_rate",
    "weights", "init", "teacher", "extra", "noise",
    "unlabelled", "validate", "tables", "fold", "seed", "encoder", "waveform", "spectrogram", "loss",
}  # fmt: skip


class Job:
    def __init__(self, data: PathLike | None, options: Options) -> None:
        if options.fold == "all":
            raise FastbirdError("--fold all is for train. Name one fold.")
        self.options = options
        self.fold = options.fold
        self.weights = Path(options.weights) if options.weights else None
        self.init = Run.find(self._own_fold(options.init), options.encoder) if options.init else None
        named = as_list(options.teacher or ())
        teachers = each_run(named) if self.fold is None else map(self._own_fold, named)
        self.teachers = [Run.find(run) for run in teachers]
        self.data = ShardSet.find(data)
        self.embedder = self._embedder()
        self.recipe = self._recipe()
        if self.recipe.targets.scored_weight != 1 and not self.recipe.targets.scored and self.data.manifest.scored:
            self.recipe = load_recipe(self.recipe, {"targets.scored": self.data.manifest.scored})
        self._check()
        extra = as_list(options.extra)
        tables = options.tables and self._own_fold(options.tables)
        self.sources = Sources(
            self.recipe, self.data, self.fold, extra, options.noise, options.unlabelled, tables, options.validate
        )
        self.classes = self.sources.classes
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

    def _own_fold(self, path: PathLike) -> PathLike:
        """Of a folder of folds, the one that never learnt from what this run holds out."""
        if not (folds := folds_in(path)):
            return path
        if self.fold not in folds:
            raise FastbirdError(
                f"{path} has the folds {some(folds)}, and this run is of none of them. Name one inside it."
            )
        return folds[self.fold]

    def _recipe(self) -> Recipe:
        options = self.options
        if options.encoder is not None and options.arch:
            raise FastbirdError("Give an encoder or an arch, not both.")
        shorthands = {
            "network.arch": options.arch if options.encoder is None else CUSTOM,
            "network.pretrained": options.pretrained if options.encoder is None else False,
            "plan.seconds": options.window,
            "epochs": options.epochs,
            "batch_size": options.batch_size,
        }
        given = {key: value for key, value in shorthands.items() if value is not None}
        overrides = dict(options.overrides or {})
        for key in (key for key in given if overrides.get(key, given[key]) != given[key]):
            log.warning("%s is given twice: using the option's %r, and not --set's %r", key, given[key], overrides[key])
        implied = self._for_embedder() | self._distilling() | self._inherited({*overrides, *given})
        recipe = load_recipe(options.recipe, implied | overrides | given)
        if self.init:
            log.info("Starting from the %s of %s", recipe.network.arch, self.init.path)
            if unlike := differences(self.init.recipe.frontend, recipe.frontend):
                log.warning("%s learnt on another front end: %s", self.init.path, "; ".join(unlike))
        return recipe

    def _embedder(self) -> "Embedder | None":
        options = self.options
        if not options.embedder:
            return None
        from fastbird.models.embedder import Embedder

        seconds = options.window or (options.overrides or {}).get("plan.seconds")
        return Embedder.open(Path(options.embedder), options.embedder_rate, seconds)

    def _for_embedder(self) -> dict[str, Any]:
        """Crops are as long as the embedder's window, and are resampled after the mixes."""
        if not self.embedder:
            return {}
        rate = self.data.manifest.sample_rate
        top_hz = min(rate, self.embedder.source.sample_rate) / 2
        return {"plan.seconds": self.embedder.source.seconds, "frontend.sample_rate": rate, "frontend.f_max": top_hz}

    def _distilling(self) -> dict[str, Any]:
        """A term for the teachers, where the recipe has none."""
        if not self.teachers or (own := load_recipe(self.options.recipe)).needs_teacher:
            return {}
        weight = _TEACHERS_WEIGHT * sum(term.weight for term in own.loss)
        return {"loss.kl-teacher-student": {"weight": weight, "temperature": _TEACHERS_TEMPERATURE}}

    def _inherited(self, given: set[str]) -> dict[str, Any]:
        """The network of the run that this one starts from; or its first teacher's, unless the user names one."""
        is_told = "network.arch" in given or "network" in given or names_a_network(self.options.recipe)
        parent = self.init or (None if is_told else next(iter(self.teachers), None))
        if not parent or parent.recipe.is_probe or self.embedder:
            return {}
        network = parent.recipe.network.model_dump(mode="json", exclude_none=True)
        keys = ["arch", "squeezeformer"] + ([] if self.weights else ["pretrained"])
        return {f"network.{key}": network[key] for key in keys if key in network}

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
            (recipe.is_probe and (options.fused or options.compile), "A probe is neither fused nor compiled."),
            (
                has_mixes_on_mel and (recipe.is_probe or any(run.recipe.is_probe for run in self.teachers)),
                "A probe has no spectrogram to mix. Add --set spectrogram=off.",
            ),
        ):
            if is_wrong:
                raise FastbirdError(remedy)


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
