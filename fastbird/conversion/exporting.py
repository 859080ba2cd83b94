"""`export`: write a run as an OpenVINO model, and prove that it scores the same."""

import logging
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

import fastbird
from fastbird.conversion.graphs import convert, save_graph, save_spectrogram
from fastbird.errors import FastbirdError
from fastbird.feed.loader import Feed
from fastbird.feed.plan import CropPlan
from fastbird.feed.targets import Targets
from fastbird.folders import PathLike
from fastbird.inference.model import Member, Model, ModelManifest
from fastbird.inference.runtime import openvino
from fastbird.recipe.schema import Recipe
from fastbird.shards.shardset import ShardSet
from fastbird.training.run import Run

log = logging.getLogger(__name__)

TOLERANCE = 1e-3
_CHECK_CROPS = 16


def export(run: PathLike, *, out: PathLike = "model", data: PathLike | None = None) -> Model:
    """Export a finished run. `data` is the shard set whose audio checks it; by default, the run's."""
    source, folder = Run(run), Path(out)
    with ModelManifest.claim(folder) as finished:
        if finished is None:
            _write(source, folder, ShardSet(data) if data else source.data())
        elif [member.run_sha256 for member in finished.members] != [source.weights_sha256]:
            raise FastbirdError(f"{folder} holds a model of another run. Delete it, or choose another --out.")
        else:
            log.info("%s is up to date", folder)
    return Model(folder)


def _write(run: Run, folder: Path, data: ShardSet) -> None:
    scorer, windows = run.scorer(), _check_windows(data, run.recipe)
    graph, weights = save_graph(convert(scorer), folder / "member-0")
    member = Member(
        graph=graph,
        weights=weights,
        spectrogram=save_spectrogram(scorer, folder / "spectrogram-0.npz"),
        share=1.0,
        run_sha256=run.weights_sha256,
        recipe=run.recipe.model_dump(mode="json"),
    )
    manifest = ModelManifest(
        classes=run.classes,
        sample_rate=scorer.sample_rate,
        window_samples=scorer.window_samples,
        members=[member],
        versions={"fastbird": fastbird.__version__, "openvino": openvino.get_version()},
    )
    difference = float(np.abs(Model(folder, manifest).score(windows) - scorer.score(windows)).max())
    if not difference <= TOLERANCE:
        raise FastbirdError(
            f"The exported model differs from the trained network by {difference:.2g} in probability, "
            f"more than {TOLERANCE}, so {folder} is left unfinished."
        )
    manifest.model_copy(update={"checks": {"largest_difference": difference}}).write(folder)


def _check_windows(data: ShardSet, recipe: Recipe) -> np.ndarray:
    """Real crops, and silence."""
    if data.manifest.sample_rate != recipe.frontend.sample_rate:
        raise FastbirdError(
            f"{data.path} is not at the run's {recipe.frontend.sample_rate} Hz. Give other --data."
        )
    plan = CropPlan(
        np.arange(len(data)), data.index["samples"].to_numpy(), recipe.window_samples, _CHECK_CROPS, 0
    )
    with closing(
        Feed(data, Targets(data.index, data.classes, recipe.targets), torch.device("cpu"), "cpu")
    ) as feed:
        crops = feed.load(plan.crops(0)).inputs.numpy()
    return np.concatenate([crops, np.zeros_like(crops[:1])])
