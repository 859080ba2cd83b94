"""Assembling the feed and the step that a job describes."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fastbird import host
from fastbird.augment.mixers import build_transform
from fastbird.batch import Batch
from fastbird.errors import FastbirdError, some
from fastbird.feed.loader import Feed, choose_loader
from fastbird.feed.targets import Targets
from fastbird.network.classifier import Classifier, build_classifier
from fastbird.network.frontend import Frontend
from fastbird.recipe.schema import Recipe
from fastbird.training import memory
from fastbird.training.job import Job
from fastbird.training.objective import Objective
from fastbird.training.step import Stage, Step
from fastbird.training.teacher import Teacher
from fastbird.training.update import Update
from fastbird.training.world import World

log = logging.getLogger(__name__)

_ROWS_WORTH_COMPILING = 500_000
_WAVEFORM_COPIES = 8  # prefetched batches, and the mixers' copies at twice the length


def build_feed(job: Job, world: World) -> Feed:
    if world.device.type == "cpu":
        host.keep_freed_memory()
    loader = choose_loader(job.options.loader, world.device, job.data.manifest.codec)
    targets = Targets(job.data.index, job.data.classes, job.recipe.targets)
    return Feed(job.data, targets, world.device, loader, job.options.threads)


def build_stages(recipe: Recipe, device: torch.device) -> list[Stage]:
    frontend = Frontend(recipe.frontend).to(device)
    return [
        *(Stage(spec.kind, spec.p, build_transform(spec)) for spec in recipe.waveform),
        Stage("mel", 1.0, lambda batch: batch._replace(inputs=frontend(batch.inputs))),
        *(Stage(spec.kind, spec.p, build_transform(spec)) for spec in recipe.spectrogram),
    ]


def compiles(job: Job, world: World) -> bool:
    if job.options.compile is not None:
        return job.options.compile
    return world.device.type == "cuda" and job.steps * job.recipe.batch_size >= _ROWS_WORTH_COMPILING


def build_step(job: Job, world: World, pretrained: bool, micro_batch: int | None) -> Step:
    """A step that is ready to run at full speed. Without `micro_batch`, the largest that fits is used."""
    recipe, compiled = job.recipe, compiles(job, world)
    if recipe.batch_size % world.size or recipe.batch_size < 2 * world.size:
        raise FastbirdError(f"A batch of {recipe.batch_size} does not split among {world.size} ranks.")
    world.seed(job.options.seed)
    network = build_classifier(
        recipe.network, len(job.data.classes), pretrained, job.weights if pretrained else None
    )
    network.tuned_for(torch.device("cpu"))
    sizes = _micro_batch_sizes(job, world, network, micro_batch, compiled)
    network.to(world.device)

    objective: Callable[[Batch], Any] = Objective(network, recipe.loss)
    if compiled:
        log.info("Compiling the network for each input length; this takes minutes the first time")
        objective = torch.compile(objective, dynamic=False)
    stages, update = build_stages(recipe, world.device), Update(network, recipe.update, world)
    if job.teacher:
        stages.append(Stage("teacher", 1.0, Teacher(job.teacher, job.data.classes, world, compiled)))
    step = Step(stages, objective, update, world, job.options.seed, sizes[0])
    if world.size > 1:
        parallel = DistributedDataParallel(objective, broadcast_buffers=False)  # type: ignore[arg-type]
        step = replace(step, objective=parallel, delay_sync=parallel.no_sync)
    if world.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    if world.device.type == "cuda" or compiled:
        step = warmed_up(step, _noise(job, recipe.batch_size // world.size, world.device), sizes)
    return step


def warmed_up(step: Step, batch: Batch, sizes: list[int]) -> Step:
    """The step with the first of the micro-batch `sizes` that does not run out of memory."""
    for size in sizes:
        candidate = replace(step, micro_batch=size)
        try:
            candidate.warm_up(batch)
            return candidate
        except torch.OutOfMemoryError:
            log.info("Micro-batches of %d rows do not fit", size)
        torch.compiler.reset()
        torch.cuda.empty_cache()
    raise FastbirdError(
        f"The GPU ran out of memory at {sizes[-1]} rows. Give a smaller --micro-batch or network."
    )


def _micro_batch_sizes(
    job: Job, world: World, network: Classifier, given: int | None, compiled: bool
) -> list[int]:
    rows = job.recipe.batch_size // world.size
    if given is not None:
        if given not in (valid := memory.micro_batch_sizes(rows)):
            raise FastbirdError(
                f"A micro-batch of {given} does not suit {rows} rows. --micro-batch can be {some(valid, 20)}."
            )
        return [given]
    longest = _noise(job, 1, torch.device("cpu"))
    for stage in build_stages(job.recipe, torch.device("cpu")):
        longest = stage.transform(longest) if stage.p else longest
    weight_bytes = sum(weight.nbytes for weight in network.parameters())
    # Weights, gradients, two moments and the average.
    fixed_bytes = 5 * weight_bytes + _WAVEFORM_COPIES * rows * job.recipe.window_samples * 4
    fitting = memory.rows_that_fit(
        memory.saved_bytes_per_row(network, longest.inputs), fixed_bytes, world, compiled
    )
    sizes = memory.sizes_that_fit(rows, min(world.gathered(fitting)))
    # A rank that fell back alone would leave the others waiting.
    return sizes if world.size == 1 else sizes[:1]


def _noise(job: Job, rows: int, device: torch.device) -> Batch:
    classes = len(job.data.classes)
    return Batch(
        inputs=torch.randn(rows, job.recipe.window_samples, device=device),
        targets=torch.zeros(rows, classes, device=device),
        weights=torch.ones(rows, classes, device=device),
        domain=torch.zeros(rows, dtype=torch.int64, device=device),
        mixable=torch.ones(rows, dtype=torch.bool, device=device),
    )
