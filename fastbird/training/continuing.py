"""Carrying a run on: from its own checkpoint, from a copy that cannot be written, or for more epochs."""

import logging
import shutil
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


def reopen_if_longer(job: Job, folder: Path) -> None:
    """Make a finished run unfinished, if the job is the same but for more epochs. Its result stays inside it."""
    if not (folder / MANIFEST).exists():
        return
    finished = RunManifest.read(folder)
    epochs = finished.identity.recipe.epochs
    if epochs >= job.recipe.epochs:
        return
    _require_continues(job, finished.identity, folder)
    inside(folder, runs.CHECKPOINT)
    kept = runs.epoch_folder(folder, epochs)
    with RunManifest.claim(kept) as is_kept:
        if not is_kept:
            embedder = (finished.embedder.graph.name, finished.embedder.weights.name) if finished.embedder else ()
            for name in (*_RESULTS, *embedder):
                shutil.copyfile(inside(folder, name), kept / name)
            finished.model_copy(update={"data_path": f"../{finished.data_path}"}).write(kept)
    log.info("Training %s on. Its result after %d epochs is kept in %s", folder, epochs, kept)
    (folder / MANIFEST).replace(folder / runs.SETUP)


def where_it_stopped(job: Job, folder: Path, resume: PathLike | None) -> tuple[Checkpoint | None, int | None]:
    """The checkpoint to carry on from, and the micro-batch to use. The folder's own comes before that of `resume`."""
    source = folder
    if resume and not (folder / runs.CHECKPOINT).exists():
        source = _own_part(Path(resume), job.fold) or folder
    if not (source / runs.CHECKPOINT).exists():
        return None, job.options.micro_batch
    stored = RunManifest.read(source, MANIFEST if (source / MANIFEST).exists() else runs.SETUP)
    _require_continues(job, stored.identity, source)
    checkpoint = load_checkpoint(source)
    if source != folder:
        stored.write(folder, runs.SETUP)
        with atomic(folder / runs.CHECKPOINT) as scratch:
            shutil.copyfile(source / runs.CHECKPOINT, scratch)
    return checkpoint, job.options.micro_batch or stored.micro_batch


def _own_part(resume: Path, fold: int | None) -> Path | None:
    """Of a folder of folds, the later ones may not have begun."""
    if (folds := runs.folds_in(resume)) and fold is not None:
        return folds.get(fold)
    if not (resume / runs.CHECKPOINT).exists():
        raise FastbirdError(f"--resume {resume} holds no {runs.CHECKPOINT}. Name a run, or a folder of folds.")
    return resume


def _require_continues(job: Job, stored: Identity, folder: Path) -> None:
    epochs = max(stored.recipe.epochs, job.recipe.epochs)
    longer = stored.model_copy(update={"recipe": stored.recipe.model_copy(update={"epochs": epochs})})
    # An encoder that is built anew has new random weights, and the checkpoint replaces them.
    job.identity.without([OWN_STATE]).require_same(longer.without([OWN_STATE]), folder)
