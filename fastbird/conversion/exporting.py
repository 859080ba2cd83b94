"""`export`: write runs as one OpenVINO model, and prove that it scores the same."""

import hashlib
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

import fastbird
from fastbird.conversion.graphs import convert, save_graph, save_spectrogram
from fastbird.conversion.kaggle import write_bundle
from fastbird.conversion.samples import sample_of
from fastbird.conversion.shares import Weights, shares_of
from fastbird.errors import FastbirdError, some
from fastbird.folders import PathLike, StoredFile, write_bytes
from fastbird.inference.model import Blend, Member, Model, ModelManifest, Spectrogram
from fastbird.inference.runtime import openvino
from fastbird.inference.scorer import ROW_SECONDS
from fastbird.recipe.load import load_recipe
from fastbird.recipe.postprocessing import ShiftedCopiesSpec
from fastbird.recipe.schema import Recipe
from fastbird.shards.shardset import ShardSet
from fastbird.training.run import LEARNT, Run

log = logging.getLogger(__name__)

TOLERANCE = 1e-3
_CHECK_CROPS = 15


def export(
    runs: PathLike | Iterable[PathLike],
    *,
    out: PathLike = "model",
    data: PathLike | None = None,
    weights: Weights = None,
    blend: Blend = "mean",
    overrides: Mapping[str, Any] | None = None,
    int8: bool = False,
    kaggle: bool = False,
) -> Model:
    """Export a finished run, or several as an ensemble.

    `data` is the shard set whose audio checks it; by default, the first run's. `weights` are numbers, or "fit".
    `blend` is for submissions. `overrides` change the post-processing. With `kaggle`, the folder also gets all
    that an offline notebook needs.
    """
    members, folder = ([Run.find(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)], Path(out))
    if blend not in get_args(Blend):
        raise FastbirdError(f"--blend must be mean or rank, not {blend!r}.")
    _require_compatible(members)
    recipes, shares = _recipes(members, overrides or {}), shares_of(members, weights)
    asked = (
        [run.weights_sha256 for run in members],
        [recipe.postprocess for recipe in recipes],
        weights,
        blend,
        int8,
        kaggle,
    )
    request = hashlib.sha256(ascii(asked).encode()).hexdigest()
    with ModelManifest.claim(folder) as finished:
        if finished is None:
            audio = ShardSet.find(data) if data else members[0].data()
            model = _float_model(members, recipes, shares, folder, blend, request)
            windows = sample_of(audio, model, _CHECK_CROPS).windows
            windows = np.concatenate([windows, np.zeros_like(windows[:1])])
            checks = {"largest_difference": _require_parity(model, members, windows)}
            if int8:
                from fastbird.conversion.int8 import to_int8

                model, figures = to_int8(model, audio)
                checks |= figures
            if kaggle:
                write_bundle(model)
            model.manifest.model_copy(update={"checks": checks | {"windows_a_minute": _speed(model, windows)}}).write(
                folder
            )
        elif finished.request != request:
            raise FastbirdError(
                f"{folder} holds a model of another run or other options. Delete it, or choose another --out."
            )
        else:
            log.info("%s is up to date", folder)
    return Model(folder)


def _require_compatible(runs: Sequence[Run]) -> None:
    if not runs:
        raise FastbirdError("Name at least one run.")
    for run in runs[1:]:
        if odd := sorted(set(run.classes) ^ set(runs[0].classes)):
            raise FastbirdError(f"{run.path} and {runs[0].path} differ in the classes {some(odd)}.")
        if len({min(each.recipe.plan.seconds, ROW_SECONDS) for each in (run, runs[0])}) > 1:
            raise FastbirdError(f"{run.path} and {runs[0].path} score rows of different lengths. Match plan.seconds.")


def _recipes(runs: Sequence[Run], overrides: Mapping[str, Any]) -> list[Recipe]:
    if fixed := [key for key in overrides if key.partition(".")[0] != "postprocess"]:
        raise FastbirdError(f"Only postprocess can be set on export, not {some(fixed)}.")
    recipes = [load_recipe(run.recipe, overrides) for run in runs]
    named = [name for step in recipes[0].postprocess for name in getattr(step, "classes", ())]
    if unknown := [name for name in named if name not in runs[0].classes]:
        raise FastbirdError(f"The post-processing names {some(unknown)}, which is no class.")
    if (
        len(
            {
                tuple(step for step in recipe.postprocess if not isinstance(step, ShiftedCopiesSpec))
                for recipe in recipes
            }
        )
        > 1
    ):
        log.warning("The runs' post-processing differs; the ensemble takes that of %s", runs[0].path)
    return recipes


def _float_model(
    runs: Sequence[Run], recipes: Sequence[Recipe], shares: Sequence[float], folder: Path, blend: Blend, request: str
) -> Model:
    """Its files are written, but not yet its manifest."""
    members, spectrograms = [], dict[tuple, Spectrogram]()
    for number, (run, recipe, share) in enumerate(zip(runs, recipes, shares, strict=True)):
        log.info("Converting %s", run.path)
        scorer = run.scorer()
        # What follows the mel power is in the graph, and may differ.
        mel = (recipe.window_samples, *recipe.frontend.model_dump(exclude={"top_db", "remove_floor", "size"}).values())
        if mel not in spectrograms:
            spectrograms[mel] = save_spectrogram(scorer, folder / f"spectrogram-{len(spectrograms)}.npz")
        graph, weights = save_graph(convert(scorer, runs[0].classes), folder / f"member-{number}")
        members.append(
            Member(
                graph=graph,
                weights=weights,
                spectrogram=spectrograms[mel],
                shifts=recipe.shifts,
                share=share,
                run_sha256=run.weights_sha256,
                recipe=recipe.model_dump(mode="json"),
            )
        )
    write_bytes(folder / LEARNT, "\n".join(sorted(frozenset().union(*(run.learnt for run in runs)))).encode())
    rate = max(recipe.frontend.sample_rate for recipe in recipes)
    manifest = ModelManifest(
        classes=runs[0].classes,
        sample_rate=rate,
        window_samples=round(rate * max(recipe.plan.seconds for recipe in recipes)),
        members=members,
        postprocess=recipes[0].postprocess,
        submission_blend=blend,
        precision="f32",
        learnt=StoredFile.of(folder / LEARNT),
        request=request,
        versions={"fastbird": fastbird.__version__, "openvino": openvino.get_version()},
    )
    return Model(folder, manifest)


def _require_parity(model: Model, runs: Sequence[Run], windows: np.ndarray) -> float:
    exported, largest = model.outputs(windows)["members"], 0.0
    for number, (run, member) in enumerate(zip(runs, model.manifest.members, strict=True)):
        scorer = run.scorer()
        scorer.shifts = member.shifts
        trained = scorer.score(np.stack([model.heard(window, member.spectrogram) for window in windows]))
        difference = float(
            np.abs(exported[:, number] - trained[:, [run.classes.index(name) for name in model.classes]]).max()
        )
        if not difference <= TOLERANCE:
            raise FastbirdError(
                f"The export of {run.path} differs from the trained network by {difference:.2g} in probability, "
                f"more than {TOLERANCE}, so {model.path} is left unfinished."
            )
        largest = max(largest, difference)
    return largest


def _speed(model: Model, windows: np.ndarray) -> float:
    model.score(windows[:4])
    started = time.perf_counter()
    return round(60 * len(model.score(windows)) / (time.perf_counter() - started))
