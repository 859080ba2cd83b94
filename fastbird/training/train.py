"""`train`: start, resume or finish a run."""

import logging
import math
import shutil
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from pydantic import PositiveInt

from fastbird.errors import FastbirdError, some
from fastbird.feed.loader import Feed
from fastbird.files import runs
from fastbird.files.folders import MANIFEST, PathLike, atomic, write_bytes, write_parquet
from fastbird.files.learnt import LEARNT, write_learnt
from fastbird.files.tables import write_table
from fastbird.models import run
from fastbird.models.checkpoint import Best, Checkpoint, for_scoring
from fastbird.models.run import Run, RunManifest
from fastbird.network.classifier import copy_into
from fastbird.options import checks_options
from fastbird.shards.folds import sound_folds
from fastbird.shards.shardset import ALWAYS_TRAIN, ShardSet
from fastbird.training.batch_picture import draw_batch
from fastbird.training.build import build_feed, build_step
from fastbird.training.continuing import inputs_of_unfinished, reopened_if_longer, where_it_stopped
from fastbird.training.deadline import Deadline, OutOfTimeError
from fastbird.training.job import Job
from fastbird.training.journal import Journal, Tally
from fastbird.training.options import Options
from fastbird.training.saving import Saver, deferred_interrupts
from fastbird.training.step import Step
from fastbird.training.validation import Validation
from fastbird.training.world import World, joined_world

log = logging.getLogger(__name__)

_GPU_STEPS_BETWEEN_LOGS = 20
_FEWEST_DEFAULT_STEPS = 2000


class Sitting(NamedTuple):
    """The options of one call, which change no result."""

    deadline: Deadline
    resume: PathLike | None
    save_every: int | None


@checks_options(Options)
def train(
    data: PathLike | None = None,
    *,
    out: PathLike | None = None,
    time_limit: str | float | None = None,
    resume: PathLike | None = None,
    save_every: PositiveInt | None = None,
    **options: Any,
) -> Run | list[Run] | None:
    """Train on a shard set, by a `recipe` with `overrides` such as `{"update.lr": 3e-4}`.

    The options are those of `fastbird train --help`. From Python, an `encoder` replaces the backbone, and `waveform`,
    `spectrogram` and `loss` add functions to the end of the recipe's lists.

    The same call resumes an unfinished run, and returns a finished one untouched; with more `epochs` it trains on.
    `resume` names a run to carry on from and leave as it is. Under `torchrun`, only rank 0 returns the run; the
    others return None. So does a call that its `time_limit` stops, which is in seconds or as in "11h". With
    `fold="all"` it returns a run for each fold, in `out/fold0` and so on.
    """
    sitting = Sitting(Deadline(time_limit), resume, save_every)
    asked = Options(**options)
    begun_on = inputs_of_unfinished(out, resume)
    if asked.fold != "all":
        jobs = iter([(Job(data, asked, begun_on), out)])
    elif out and any((Path(out) / name).exists() for name in (MANIFEST, runs.SETUP)):
        raise FastbirdError(f"{out} holds a run already. Choose another --out for the folds.")
    elif folds := sorted(set(sound_folds(ShardSet.find(data).as_of(begun_on).index).tolist()) - {ALWAYS_TRAIN}):
        jobs = ((Job(data, replace(asked, fold=fold), begun_on), out and runs.fold_folder(out, fold)) for fold in folds)
    else:
        raise FastbirdError("No recording of this set can be held out. Use --fold none.")
    with joined_world(asked.device) as world:
        try:
            folders = [_train(job, world, folder, sitting) for job, folder in jobs]
        except OutOfTimeError:
            log.warning("Stopped for the time limit, with a checkpoint. The same command carries on")
            return None
    if not world.is_leader:
        return None
    finished = [Run(folder, asked.encoder) for folder in folders]
    return finished if asked.fold == "all" else finished[0]


def _train(job: Job, world: World, out: PathLike | None, sitting: Sitting) -> Path:
    folder = _default_folder(job) if out is None else Path(out)
    with (
        reopened_if_longer(job, folder) if world.is_leader else nullcontext(),
        RunManifest.claim(folder) if world.is_leader else nullcontext() as finished,
    ):
        if finished := world.from_leader(finished):
            job.identity.require_same(finished.identity, folder)
            if job.options.micro_batch not in (None, finished.micro_batch):
                raise FastbirdError(
                    f"{folder} is a different run, in micro-batches of {finished.micro_batch}. Choose another --out."
                )
            log.info("%s is finished already", folder)
        else:
            _complete(job, world, folder, sitting)
    return folder


def _default_folder(job: Job) -> Path:
    folder = job.identity.default_folder()
    as_in_format_1 = job.identity.without(run.SINCE_FORMAT_2).default_folder()
    if (as_in_format_1 / runs.SETUP).exists():
        return as_in_format_1
    # Batch norm sees one micro-batch. An unfinished run may go on in smaller ones, after running out of memory.
    micro_batch = job.options.micro_batch
    if micro_batch and (folder / MANIFEST).exists() and RunManifest.read(folder).micro_batch != micro_batch:
        return folder.with_name(f"{folder.name}-micro{micro_batch}")
    return folder


def _complete(job: Job, world: World, folder: Path, sitting: Sitting) -> None:
    stopped = where_it_stopped(job, folder, sitting.resume) if world.is_leader else (None, None)
    checkpoint, micro_batch = world.from_leader(stopped)
    with closing(build_feed(job, world)) as feed:
        was_fused = checkpoint is not None and checkpoint.get("network_pass") == "fused"
        step = build_step(job, world, not checkpoint, micro_batch, was_fused)
        if checkpoint:
            step.update.load_state_dict(checkpoint["update"])
        if world.is_leader:
            _write_setup(job, step, folder)
            _announce(job, step, feed, folder, checkpoint)
            draw_batch(job, feed, world, folder)
        validation = Validation(job, world, feed, step.update.ema, step.micro_batch)
        _fit(job, step, feed, validation, folder, checkpoint, sitting)


def _announce(job: Job, step: Step, feed: Feed, folder: Path, checkpoint: Checkpoint | None) -> None:
    log.info(f"Resuming {folder} after step {checkpoint['steps_done']}" if checkpoint else f"Starting {folder}")
    log.info(
        f"{(~job.sources.held_out).sum()} recordings train and {len(job.validation)} validate; {job.steps} steps of "
        f"{job.recipe.batch_size} rows in micro-batches of {step.micro_batch}; {feed.loader} loader"
    )
    if job.start and not job.init and not checkpoint:
        log.info("Starting from the weights of the teacher %s", job.start.path)
    if job.leaked:
        log.warning(
            "Leaving %d recordings out of validation, because this run or an ancestor trains on them too", job.leaked
        )
    if job.options.validate and job.fold is not None:
        log.warning("Fold %d is held out, and --validate takes its place. --fold none trains on it too", job.fold)
    elif job.fold is not None and (unvalidated := job.data.manifest.unvalidated):
        log.warning("%d species always train and are unvalidated: %s", len(unvalidated), some(unvalidated))
    if job.recipe.validation.keep != "last" and not len(job.validation):
        log.warning("Nothing validates, so the last epoch is kept")
    if job.options.recipe == "sumix" and job.steps < _FEWEST_DEFAULT_STEPS:
        log.warning(
            "The default recipe is made for about 10,000 steps, and this run has %d. "
            "On a small set, --recipe quick does better.",
            job.steps,
        )


def _fit(
    job: Job,
    step: Step,
    feed: Feed,
    validation: Validation,
    folder: Path,
    checkpoint: Checkpoint | None,
    sitting: Sitting,
) -> None:
    """Take the remaining steps, and write the result."""
    done, best = (checkpoint["steps_done"], checkpoint["best"]) if checkpoint else (0, None)
    saver = Saver(folder)
    journal = None
    with ExitStack() as stack:
        if step.world.is_leader:
            saved = checkpoint["journal"] if checkpoint else None
            journal = stack.enter_context(closing(Journal(folder, job.steps, job.recipe, done, saved)))
        interrupted = stack.enter_context(deferred_interrupts())
        for recent in stack.enter_context(closing(_steps_between_logs(job, step, feed, done))):
            done += recent.steps
            if not (math.isfinite(recent.loss) and step.update.is_finite()):
                raise FastbirdError(
                    f"Training diverged by step {done}; {folder} keeps its last good checkpoint. "
                    "Try a lower rate, as in --set update.lr=3e-4."
                )
            reasons = step.world.gathered((interrupted.is_set(), sitting.deadline.is_near() and done < job.steps))
            is_interrupted, is_late = map(any, zip(*reasons, strict=True))
            stopping = is_interrupted or is_late
            epoch_ended = job.ends_epoch(done)
            scores = validation.metrics() if epoch_ended else {}
            epoch = min(job.plan.epochs_after(done), job.recipe.epochs)
            if journal:
                journal.add(recent)
                if epoch_ended:
                    journal.end_epoch(epoch, scores)
                    best = _keep_best(best, journal.epochs[-1], job.recipe.validation.keep, step)
            if sitting.save_every and epoch_ended and not epoch % sitting.save_every and done < job.steps:
                _save_epoch(job, step, validation, runs.epoch_folder(folder, epoch), journal)
            if journal and (stopping or done == job.steps or saver.is_due(epoch_ended)):
                saver.save(_checkpoint(done, step, journal, best))
            if stopping:
                step.world.gathered(None)  # no rank leaves before the checkpoint is written
                raise KeyboardInterrupt if is_interrupted else OutOfTimeError
    if best := step.world.from_leader(best):
        copy_into(step.update.ema.state_dict(), best["weights"])
    figures = best["figures"] if best else journal.epochs[-1] if journal else {}
    _write_result(job, step, validation, folder, figures)


def _save_epoch(job: Job, step: Step, validation: Validation, folder: Path, journal: Journal | None) -> None:
    if journal:
        folder.mkdir(exist_ok=True)
        _write_setup(job, step, folder)
        shutil.copyfile(folder.with_name(runs.METRICS), folder / runs.METRICS)
    _write_result(job, step, validation, folder, journal.epochs[-1] if journal else {})


def _write_setup(job: Job, step: Step, folder: Path) -> None:
    job.manifest(folder, step.micro_batch).write(folder, runs.SETUP)
    write_bytes(folder / runs.RECIPE, job.recipe.to_toml().encode())
    write_learnt(folder / LEARNT, job.learnt)


def _write_result(job: Job, step: Step, validation: Validation, folder: Path, figures: dict[str, Any]) -> None:
    """Finish a run's folder, with the weights that are in the EMA. Every rank calls it."""
    out_of_fold, its_labels = validation.out_of_fold()
    if not step.world.is_leader:
        return
    weights = step.update.network.unpadded(for_scoring(step.update.ema.state_dict()))
    write_bytes(folder / runs.WEIGHTS, safetensors.torch.save(weights))
    write_parquet(folder / runs.OUT_OF_FOLD, out_of_fold)
    with atomic(folder / runs.OUT_OF_FOLD_LABELS) as scratch:
        write_table(its_labels, scratch)
    RunManifest.read(folder, runs.SETUP).model_copy(update={"metrics": figures}).write(folder)
    (folder / runs.SETUP).unlink()


def _checkpoint(steps_done: int, step: Step, journal: Journal, best: Best | None) -> Checkpoint:
    return Checkpoint(
        steps_done=steps_done,
        update=step.update.state_dict(),
        journal=journal.state_dict(),
        best=best,
        network_pass=step.network_pass,
    )


def _keep_best(best: Best | None, figures: dict[str, Any], metric: str, step: Step) -> Best | None:
    """The best epoch so far by `metric`, with its EMA weights. A tie goes to the later epoch."""
    if figures.get(metric) is None or (best and best["figures"][metric] > figures[metric]):
        return best
    return Best(figures=figures, weights=step.update.network.unpadded(step.update.ema.state_dict()))


def _steps_between_logs(job: Job, step: Step, feed: Feed, first: int) -> Generator[Tally, None, None]:
    """Run from one log step to the next. Nothing is read back from the device in between."""
    world = step.world
    between_logs = _GPU_STEPS_BETWEEN_LOGS if world.device.type == "cuda" else 1
    plan = (job.plan.crops(number, world.rank, world.size) for number in range(first, job.steps))
    with closing(feed.batches(plan)) as batches:
        losses = []
        waited = 0.0
        started = time.perf_counter()
        for number in range(first, job.steps):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            losses.append(step(batch, number))
            if len(losses) == between_logs or job.ends_epoch(number + 1):
                loss = world.total(torch.stack(losses).sum()).item() / world.size
                yield Tally(len(losses), loss, time.perf_counter() - started, waited)
                losses = []
                waited = 0.0
                started = time.perf_counter()
