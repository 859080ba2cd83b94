"""`export`: write runs as one OpenVINO model, and prove that it scores the same."""

import hashlib
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fastbird
from fastbird.errors import FastbirdError, some
from fastbird.exporting.averaging import Average
from fastbird.exporting.graphs import convert, convert_probe, save_spectrogram
from fastbird.exporting.kaggle_bundle import code_checksum, write_bundle
from fastbird.exporting.samples import sample_of
from fastbird.exporting.weights import shares_of
from fastbird.files.folders import PathLike, StoredFile, as_list, write_bytes
from fastbird.files.learnt import LEARNT, write_learnt
from fastbird.files.runs import each_run
from fastbird.models.embedder_record import NOTICE
from fastbird.models.exported import Blend, Member, Model, ModelManifest, Spectrogram
from fastbird.models.run import Run
from fastbird.models.runtime import openvino, save_graph
from fastbird.options import checks_options
from fastbird.recipe.load import load_recipe
from fastbird.recipe.schema import Recipe
from fastbird.shards.shardset import ShardSet

log = logging.getLogger(__name__)

TOLERANCE = 1e-3
_CHECK_CROPS = 15


@checks_options()
def export(
    runs: PathLike | Iterable[PathLike],
    *,
    out: PathLike = "model",
    data: PathLike | None = None,
    weights: Sequence[float] | str | None = None,
    blend: Blend = "mean",
    average: bool = False,
    overrides: Mapping[str, Any] | None = None,
    int8: bool = False,
    kaggle: bool = False,
) -> Model:
    """Export a run, or several as an ensemble; or with `average`, as one network that has their mean weights.

    `data` is the shard set whose audio checks it; by default, the first run's. `weights` are numbers, or "fit".
    `blend` is for submissions. `overrides` change the post-processing. With `kaggle`, the folder also gets all
    that an offline notebook needs.
    """
    members = [Run.find(run) for run in each_run(as_list(runs))]
    folder = Path(out)
    _require_compatible(members)
    if average and weights is not None:
        raise FastbirdError("--average weighs the runs equally. Leave out --weights.")
    members = [Average(members)] if average else members
    recipes = _recipes(members, overrides or {})
    shares = shares_of(members, weights)
    given = ShardSet.find(data) if data else None
    is_other_data = given and given.fingerprint != members[0].manifest.identity.inputs.get("data")
    other_data = [given.fingerprint] if given and is_other_data else []
    request = _request(members, recipes, weights, blend, int8, kaggle and code_checksum(), *other_data)
    with ModelManifest.claim(folder) as finished:
        if finished is None:
            audio = given or members[0].data()
            checks = members[0].require_as_good(audio) if isinstance(members[0], Average) else {}
            model = _float_model(members, recipes, shares, folder, blend, request)
            _finish(model, members, audio, int8, kaggle, checks)
        elif finished.request != request:
            raise FastbirdError(
                f"{folder} holds a model of another run or release, or other options. "
                "Delete it, or choose another --out."
            )
        else:
            log.info("%s is up to date", folder)
    return Model(folder)


def _request(runs: Sequence[Run], recipes: Sequence[Recipe], *options: object) -> str:
    """The export's identity: a checksum of all that changes the model. A test tries every option against it."""
    asked = [run.weights_sha256 for run in runs], [recipe.postprocess for recipe in recipes], *options
    return hashlib.sha256(ascii(asked).encode()).hexdigest()


def _finish(
    model: Model, runs: Sequence[Run], audio: ShardSet, int8: bool, kaggle: bool, checks: dict[str, float]
) -> None:
    """Check the float model, quantise and bundle it if asked, and write the manifest."""
    crops = sample_of(audio, model, _CHECK_CROPS).windows
    windows = np.concatenate([crops, np.zeros_like(crops[:1])])
    checks["largest_difference"] = _require_parity(model, runs, windows)
    if int8:
        from fastbird.exporting.int8 import to_int8

        model, gate_figures = to_int8(model, audio)
        checks |= gate_figures
    if model.notices:
        write_bytes(model.path / NOTICE, "".join(f"This model {notice}.\n" for notice in model.notices).encode())
    if kaggle:
        write_bundle(model)
    checks["windows_a_minute"] = _speed(model, windows)
    model.manifest.model_copy(update={"checks": checks}).write(model.path)


def _require_compatible(runs: Sequence[Run]) -> None:
    if not runs:
        raise FastbirdError("Name at least one run.")
    for run in runs[1:]:
        if odd := sorted(set(run.classes) ^ set(runs[0].classes)):
            raise FastbirdError(f"{run.path} and {runs[0].path} differ in the classes {some(odd)}.")


def _recipes(runs: Sequence[Run], overrides: Mapping[str, Any]) -> list[Recipe]:
    if fixed := [key for key in overrides if key.partition(".")[0] != "postprocess"]:
        raise FastbirdError(f"Only postprocess can be set on export, not {some(fixed)}.")
    recipes = [load_recipe(run.recipe, overrides) for run in runs]
    recipes[0].require_classes(runs[0].classes, runs[0].path)
    # Shifted copies belong to each member; the other steps act on the blend.
    on_the_blend = {tuple(step for step in each.postprocess if step.kind != "shifted-copies") for each in recipes}
    if len(on_the_blend) > 1:
        log.warning("The runs' post-processing differs; the ensemble takes that of %s", runs[0].path)
    return recipes


def _float_model(
    runs: Sequence[Run], recipes: Sequence[Recipe], shares: Sequence[float], folder: Path, blend: Blend, request: str
) -> Model:
    """Convert the runs into `folder`. The model's manifest is not written yet."""
    members = []
    spectrograms = dict[tuple, Spectrogram]()
    for number, (run, recipe, share) in enumerate(zip(runs, recipes, shares, strict=True)):
        log.info("Converting %s", run.path)
        scorer = run.scorer()
        if run.embedder:
            spectrogram = Spectrogram(
                embedder=run.embedder.source, sample_rate=scorer.sample_rate, window_samples=scorer.window_samples
            )
            converted = convert_probe(scorer, runs[0].classes, run.embedder.graph)
        else:
            # What follows the mel power is in the graph, and may differ.
            scaling = {"top_db", "remove_floor", "keep_loudness", "size"}
            mel = (recipe.window_samples, *recipe.frontend.model_dump(exclude=scaling).values())
            if mel not in spectrograms:
                spectrograms[mel] = save_spectrogram(scorer, folder / f"spectrogram-{len(spectrograms)}.npz")
            spectrogram = spectrograms[mel]
            converted = convert(scorer, runs[0].classes)
        graph, weights = save_graph(converted, folder / f"member-{number}")
        members.append(
            Member(
                graph=graph,
                weights=weights,
                spectrogram=spectrogram,
                shifts=recipe.shifts,
                reads_frames=scorer.reads_frames,
                share=share,
                run_sha256=run.weights_sha256,
                recipe=recipe.model_dump(mode="json"),
            )
        )
    write_learnt(folder / LEARNT, frozenset().union(*(run.learnt for run in runs)))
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
        lowest_rate=max(run.lowest_rate for run in runs),
        versions={"fastbird": fastbird.__version__, "openvino": openvino.get_version()},
    )
    return Model(folder, manifest)


def _require_parity(model: Model, runs: Sequence[Run], windows: np.ndarray) -> float:
    exported = model.outputs(windows)["members"]
    largest = 0.0
    for number, (run, member) in enumerate(zip(runs, model.manifest.members, strict=True)):
        scorer = run.scorer()
        scorer.shifts = member.shifts
        trained = np.stack([scorer.score(model.inputs_for(window, member.spectrogram)).max(0) for window in windows])
        in_models_order = trained[:, [run.classes.index(name) for name in model.classes]]
        difference = float(np.abs(exported[:, number] - in_models_order).max())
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
