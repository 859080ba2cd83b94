"""Assembling the feed and the step that a job describes."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from fastbird import host
from fastbird.augment.registry import build_transform
from fastbird.batch import Batch, Transform
from fastbird.devices import toolchain
from fastbird.errors import FastbirdError, first_line, some
from fastbird.feed.loader import Feed, choose_loader
from fastbird.labels.taxonomy import Taxon
from fastbird.models.network_scorer import frontend_for
from fastbird.network.classifier import Classifier, build_classifier
from fastbird.network.frontend import Frontend
from fastbird.network.probe import ProbeSize
from fastbird.recipe.learning import LbfgsSpec
from fastbird.training import memory
from fastbird.training.acceleration import Acceleration
from fastbird.training.cuda_graphs import Graphs, Recorder
from fastbird.training.job import Job, name_of
from fastbird.training.losses import LOSSES, LossInputs, LossTerm
from fastbird.training.refit import Refit, RefitStep
from fastbird.training.step import Objective, Stage, Step
from fastbird.training.teacher import Teachers, on_every_view
from fastbird.training.update import Update
from fastbird.training.world import World

log = logging.getLogger(__name__)

_WAVEFORM_COPIES = 8  # prefetched batches, and the mixers' copies at twice the length


def build_feed(job: Job, world: World) -> Feed:
    if world.device.type == "cpu":
        host.keep_freed_memory()
    pool = job.sources.pool
    loader = choose_loader(job.options.loader, world.device, pool.codec)
    if world.device.type == "cuda" and (problem := toolchain.triton_problem(world.device)):
        log.warning("Using the CPU decoder and the plain pass, which are slower. %s.", problem)
    return Feed(pool, job.sources.targets(), world.device, loader, job.options.threads)


def build_stages(job: Job, frontend: nn.Module, teachers: Teachers | None = None) -> list[Stage]:
    other_frontends = list(teachers.other_frontends.values()) if teachers else []

    def mel(batch: Batch) -> Batch:
        views = tuple(other(batch.inputs) for other in other_frontends) or None
        return batch._replace(inputs=frontend(batch.inputs), noise=None, soundscapes=None, views=views)

    def listed(specs: Sequence[Any], own: Sequence[Transform], suffix: str = "") -> list[Stage]:
        def name(kind: str) -> str:
            return kind + suffix if kind in in_both else kind

        stages = [Stage(name(spec.kind), spec.p, build_transform(spec)) for spec in specs]
        return stages + [Stage(name_of(function), 1.0, function, capturable=False) for function in own]

    recipe = job.recipe
    in_both = {spec.kind for spec in recipe.waveform} & {spec.kind for spec in recipe.spectrogram}
    on_waveforms = listed(recipe.waveform, job.options.waveform)
    on_spectrograms = listed(recipe.spectrogram, job.options.spectrogram, " on mel")
    if other_frontends:  # a graph cannot wind chance back
        on_spectrograms = [Stage(each.name, each.p, on_every_view(each.transform), False) for each in on_spectrograms]
    taught = [Stage("teacher", 1.0, teachers)] if teachers else []
    # An embedder runs on the host.
    embeds = job.embedder is not None or any(run.recipe.is_probe for run in job.teachers)
    return [
        *on_waveforms,
        Stage("embedder" if job.embedder else "mel", 1.0, mel, not embeds),
        *on_spectrograms,
        *taught,
    ]


def build_network(job: Job, starting_weights: bool) -> Classifier:
    """The classifier. Without `starting_weights` it is random, for a checkpoint to fill or a profile to time."""
    pretrained = starting_weights and job.recipe.network.pretrained and not job.start
    weights = job.weights if pretrained else None
    probe = ProbeSize.of(job.embedder.width, job.embedder.classes, len(job.classes)) if job.embedder else None
    network = build_classifier(
        job.recipe,
        len(job.classes),
        pretrained,
        weights,
        job.options.encoder,
        probe,
    )
    if job.start and starting_weights:
        try:
            network.start_from(job.start.network(), job.start.classes, job.classes)
        except RuntimeError as error:
            raise FastbirdError(
                f"The backbone of {job.start.path} ({job.start.recipe.network.arch}) does not fit this recipe's."
            ) from error
    network.freeze(job.recipe.network.frozen)
    return network


def build_terms(job: Job, network: Classifier) -> list[tuple[float, LossTerm]]:
    """The loss terms, each with its weight in the sum. Those that learn join the network, and its update."""
    embeddings = job.sources.annotations.embeddings
    given = LossInputs(
        embedding_width=network.head.width,
        taxa=[job.data.manifest.taxonomy.get(name, Taxon()) for name in job.classes],
        teachers_embedding_width=embeddings.values.shape[1] if embeddings else None,
    )
    terms = [(spec.weight, LOSSES[spec.kind](spec, given)) for spec in job.recipe.loss]
    terms += [(1.0, term) for term in job.options.loss]
    network.auxiliary.update({str(at): term for at, (_, term) in enumerate(terms) if isinstance(term, nn.Module)})
    return terms


def build_step(
    job: Job, world: World, starting_weights: bool, micro_batch: int | None, was_fused: bool = False
) -> Step:
    """A step that is ready to run at full speed. Without `micro_batch`, the largest that fits is used."""
    recipe = job.recipe
    if recipe.batch_size % world.size or recipe.batch_size < 2 * world.size:
        raise FastbirdError(f"A batch of {recipe.batch_size} does not split among {world.size} ranks.")
    rows = recipe.batch_size // world.size
    if micro_batch is not None and micro_batch not in (valid := memory.micro_batch_sizes(rows)):
        raise FastbirdError(
            f"A micro-batch of {micro_batch} does not suit {rows} rows. --micro-batch can be {some(valid, 20)}."
        )
    world.seed(job.options.seed)
    network = build_network(job, starting_weights)
    terms = build_terms(job, network)
    if world.size > 1:
        network.load_state_dict(world.from_leader(network.state_dict()))  # a user's modules may differ by rank
    teachers = Teachers(job.teachers, recipe, job.classes, world) if job.teachers else None
    if isinstance(recipe.update, LbfgsSpec):
        assert job.embedder
        stages = build_stages(job, frontend_for(recipe, job.embedder), teachers)
        refit = Refit(network.to(world.device), terms, recipe.update, job.embedder.classifier, job.steps)
        return RefitStep(stages, Objective(network, terms), refit, world, job.options.seed, rows, is_due=job.ends_epoch)
    network.tuned_for(torch.device("cpu"))
    estimate = _estimate_memory(job, world, network)
    network.to(world.device)
    frontend = Frontend(recipe).to(world.device)

    first_batch = cache(partial(_first_batch, job, world))
    acceleration = Acceleration(job, world, was_fused)
    trial_rows = max(2, estimate.rows("plain") // 2)  # the trial's reference is in fp32
    acceleration.choose(
        frontend, network, teachers.members if teachers else [], lambda: first_batch().inputs[:trial_rows]
    )
    log.info("%s", acceleration)

    objective: Callable[[Batch], Any] = Objective(network, terms)
    if acceleration.network_pass == "compiled":
        objective = torch.compile(objective, dynamic=False)
    stages = build_stages(job, frontend, teachers)
    update = Update(network, recipe.update, world, job.steps)
    sizes = [micro_batch] if micro_batch else estimate.sizes(rows, acceleration.network_pass)
    step = Step(
        stages,
        objective,
        update,
        world,
        job.options.seed,
        sizes[0],
        acceleration.network_pass,
        acceleration.captures_objective,
    )
    if world.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    if not acceleration.needs_warm_up:
        return step
    with acceleration.tuning():
        return warmed_up(step, first_batch(), sizes, acceleration.new_recorder)


def warmed_up(step: Step, batch: Batch, sizes: list[int], new_recorder: Callable[[], Recorder | None]) -> Step:
    """The step with the first of the micro-batch `sizes` that does not run out of memory."""
    # Real steps also hold the batches that the feed has ready.
    _ballast = torch.empty(3 * batch.inputs.nbytes, dtype=torch.uint8, device=step.world.device)
    for size in sizes:
        candidate = replace(step, micro_batch=size, graphs=Graphs(new_recorder()))
        if all(step.world.gathered(_warms_up(candidate, batch))):  # ranks fall back together
            for part, reason in candidate.graphs.refused.items():
                log.info("No CUDA graph for %s: %s", part, reason)
            return candidate
        log.info("Micro-batches of %d rows do not fit", size)
        del candidate
        torch.compiler.reset()
        memory.release()
    raise FastbirdError(f"The GPU ran out of memory at {sizes[-1]} rows. Give a smaller --micro-batch or network.")


def _warms_up(step: Step, batch: Batch) -> bool:
    try:
        step.warm_up(batch)
    except torch.OutOfMemoryError:
        return False
    return True


def _first_batch(job: Job, world: World) -> Batch:
    """The run's first batch, which every loader gives alike."""
    with closing(Feed(job.sources.pool, job.sources.targets(), world.device, "cpu", job.options.threads)) as feed:
        return feed.load(job.plan.crops(0, world.rank, world.size))


def _estimate_memory(job: Job, world: World, network: Classifier) -> memory.Estimate:
    """What a row of the longest input costs, counted on the network while it is still on the CPU."""
    rows = job.recipe.batch_size // world.size
    longest = _noise(job, 2, torch.device("cpu"))
    for stage in build_stages(job, Frontend(job.recipe)):
        longest = stage.transform(longest) if stage.p else longest
    weight_bytes = sum(weight.nbytes for weight in network.parameters())
    # Weights, gradients as they come and as they are kept, two moments and the average.
    fixed_bytes = 6 * weight_bytes + _WAVEFORM_COPIES * rows * job.recipe.window_samples * 4
    try:
        row_bytes = memory.saved_bytes_per_row(network, longest.inputs[:1])
    except RuntimeError as error:
        raise FastbirdError(
            f"{job.recipe.network.arch} cannot take a spectrogram of {list(longest.inputs.shape[1:])} "
            f"({first_line(error)}). Change frontend.n_mels, frontend.hop or frontend.size."
        ) from error
    return memory.Estimate(row_bytes, fixed_bytes, world)


def _noise(job: Job, rows: int, device: torch.device) -> Batch:
    """A batch with every field that the feed would fill."""
    classes = len(job.classes)
    embeddings = job.sources.annotations.embeddings
    plain = Batch(
        inputs=torch.randn(rows, job.recipe.window_samples, device=device),
        targets=torch.zeros(rows, classes, device=device),
        weights=torch.ones(rows, classes, device=device),
        domain=torch.zeros(rows, dtype=torch.int64, device=device),
        mixable=torch.ones(rows, dtype=torch.bool, device=device),
        embedding=torch.ones(rows, embeddings.values.shape[1], device=device) if embeddings else None,
    )
    return plain._replace(noise=plain.inputs, soundscapes=plain)
