"""Carrying a run on: from its own checkpoint, from a copy that cannot be written, or for more epochs."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastbird.errors import FastbirdError
from fastbird.files import runs
from fastbird.files.folders import MANIFEST, PathLike, atomic, inside
from fastbird.files.learnt import LEARNT
from fastbird.models.checkpoint import Checkpoint, load_checkpoint
from fastbird.models.run import OWN_STATE, Identity, RunManifest
from fastbird.training.job import Job

log = logging.getLogger(__name__)

_RESULTS = (runs.RECIPE, runs.METRICS, runs.WEIGHTS, LEARNT, runs.OUT_OF_FOLD, runs.OUT_OF_FOLD_LABELS)


def inputs_of_unfinished(*folders: PathLike | None) -> set[str]:
    """The checksums of what these runs began on, so that they end on that even if a shard set has grown since."""
    every = map(Path, runs.each_run(filter(None, folders)))
    begun = [folder for folder in every if (folder / runs.SETUP).exists() and (folder / runs.CHECKPOINT).exists()]
    return {value for folder in begun for value in RunManifest.read(folder, runs.SETUP).identity.inputs.values()}


@contextmanager
def reopened_if_longer(job: Job, folder: Path) -> Iterator[None]:
    """Make a finished run unfinished, if the job is the same but for more epochs. Its result stays inside it."""
    finished = RunManifest.read(folder) if (folder / MANIFEST).exists() else None
    if not finished or (epochs := finished.identity.recipe.epochs) >= job.recipe.epochs:
        yield
        return
    _require_continues(job, finished.identity, folder)
    inside(folder, runs.CHECKPOINT)
    _keep_result(folder, kept := runs.epoch_folder(folder, epochs))
    log.info("Training %s on. Its result after %d epochs is kept in %s", folder, epochs, kept)
    (folder / MANIFEST).replace(folder / runs.SETUP)
    try:
        yield
    finally:
        if (folder / runs.SETUP).exists() and RunManifest.read(folder, runs.SETUP) == finished:  # it never started
            (folder / runs.SETUP).replace(folder / MANIFEST)


def where_it_stopped(job: Job, folder: Path, resume: PathLike | None) -> tuple[Checkpoint | None, int | None]:
    """The checkpoint to carry on from, and the micro-batch to use. The folder's own comes before that of `resume`."""
    if resume and not (folder / runs.CHECKPOINT).exists() and (source := _own_part(Path(resume), job.fold)):
        _require_continues(job, _described(source).identity, source)
        _take_over(source, folder, job.recipe.epochs)
        _take_over_other_folds(Path(resume), folder, job)
    if not (folder / runs.CHECKPOINT).exists():
        return None, job.options.micro_batch
    stored = _described(folder)
    _require_continues(job, stored.identity, folder)
    return load_checkpoint(folder), job.options.micro_batch or stored.micro_batch


def _described(run: Path) -> RunManifest:
    return RunManifest.read(run, MANIFEST if (run / MANIFEST).exists() else runs.SETUP)


def _own_part(resume: Path, fold: int | None) -> Path | None:
    """Of a folder of folds, the later ones may not have begun."""
    if (folds := runs.folds_in(resume)) and fold is not None:
        return folds[fold] if fold in folds and (folds[fold] / runs.CHECKPOINT).exists() else None
    if not (resume / runs.CHECKPOINT).exists():
        raise FastbirdError(f"--resume {resume} holds no {runs.CHECKPOINT}. Name a run, or a folder of folds.")
    return resume


def _take_over_other_folds(resume: Path, folder: Path, job: Job) -> None:
    """Now, since this sitting may end before their turn, and the next one resumes from its output alone."""
    if job.fold is None or folder != runs.fold_folder(folder.parent, job.fold):
        return
    for fold, source in runs.folds_in(resume).items():
        own = runs.fold_folder(folder.parent, fold)
        if (source / runs.CHECKPOINT).exists() and not own.exists():
            with RunManifest.claim(own):
                _take_over(source, own, job.recipe.epochs)


def _take_over(source: Path, folder: Path, epochs: int) -> None:
    """Make `folder` an unfinished run that stands where `source` does, and has the epochs that it kept."""
    stored = _described(source)
    stored.write(folder, runs.SETUP)
    for manifest in source.glob(f"epoch-*/{MANIFEST}"):
        _keep_result(manifest.parent, folder / manifest.parent.name)
    if (source / MANIFEST).exists() and stored.identity.recipe.epochs < epochs:
        _keep_result(source, runs.epoch_folder(folder, stored.identity.recipe.epochs))
    with atomic(folder / runs.CHECKPOINT) as scratch:
        shutil.copyfile(source / runs.CHECKPOINT, scratch)


def _keep_result(run: Path, kept: Path) -> None:
    finished = RunManifest.read(run)
    with RunManifest.claim(kept) as is_kept:
        if not is_kept:
            embedder = (finished.embedder.graph.name, finished.embedder.weights.name) if finished.embedder else ()
            for name in (*_RESULTS, *embedder):
                shutil.copyfile(inside(run, name), kept / name)
            data_path = os.path.relpath(run.resolve() / finished.data_path, kept.resolve())
            finished.model_copy(update={"data_path": data_path}).write(kept)


def _require_continues(job: Job, stored: Identity, folder: Path) -> None:
    epochs = max(stored.recipe.epochs, job.recipe.epochs)
    longer = stored.model_copy(update={"recipe": stored.recipe.model_copy(update={"epochs": epochs})})
    # An encoder that is built anew has new random weights, and the checkpoint replaces them.
    job.identity.without([OWN_STATE]).require_same(longer.without([OWN_STATE]), folder)
