"""`predict --format kaggle`: a submission, within a deadline if there is one."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.audio.reader import expected_seconds
from fastbird.errors import FastbirdError
from fastbird.files.folders import PathLike
from fastbird.files.outputs import writing
from fastbird.files.tables import write_table
from fastbird.models.exported import Blend, Model
from fastbird.models.frames import Readings
from fastbird.models.scorer import ROW_SECONDS, Outputs, Scorer
from fastbird.prediction.kaggle_forms import Form
from fastbird.prediction.predictor import Outcome, Predictor, Scored

log = logging.getLogger(__name__)

_SHARE_OF_TIME = 0.92  # the rest is for surprises, and for writing


def submit(
    given: Sequence[Path],
    files: Mapping[str, Path],
    scorer: Scorer,
    out: Path | None,
    sample: PathLike | None,
    blend: Blend | None,
    minutes: float | None,
    channel: int | None,
    strict: bool,
) -> tuple[pl.DataFrame, list[Outcome]]:
    started = time.monotonic()
    beside = [path for folder in given if (path := folder.resolve().parent / "sample_submission.csv").is_file()]
    form = Form(Path(sample) if sample else next(iter(beside), None), scorer.classes)
    blend = blend or (scorer.manifest.submission_blend if isinstance(scorer, Model) else "mean")
    scorer = scorer.in_rows_of_a_submission() if isinstance(scorer, Model) else scorer
    if scorer.row_samples != ROW_SECONDS * scorer.sample_rate:
        raise FastbirdError(
            f"A submission has rows of {ROW_SECONDS} s, and this window is shorter. "
            "Export the run; for BirdNET's file, train a probe on it first."
        )
    if not isinstance(scorer, Model) and (blend != "mean" or minutes is not None):
        raise FastbirdError("--blend rank and --minutes need an exported model.")
    if blend == "rank" and form.kind != "probabilities":
        raise FastbirdError("--blend must be mean, or rank for a form that has a column for each class.")
    form.require_distinct(files)

    with writing(out) if out else nullcontext() as scratch:
        paced = scorer
        if isinstance(scorer, Model) and minutes and files:
            windows = sum(math.ceil(expected_seconds(path) / ROW_SECONDS) for path in files.values())
            paced = Paced(scorer, windows, started + 60 * minutes * _SHARE_OF_TIME)
        results = _score(files, paced, blend, channel, strict)
        outcomes = [scored.outcome for scored in results]
        outcomes += [Outcome(name, "skipped", 0.0, "out of time") for name in list(files)[len(results) :]]
        with_scores = [scored for scored in results if scored.outputs]
        by_file = [scored.outputs["probabilities"] for scored in with_scores]
        if isinstance(scorer, Model) and blend == "rank" and with_scores:
            ranks = rank_blend(np.concatenate([scored.outputs["members"] for scored in with_scores]), scorer.shares)
            by_file = np.split(ranks, np.cumsum([len(scores) for scores in by_file])[:-1])
        scores = {scored.outcome.file: values for scored, values in zip(with_scores, by_file, strict=True)}
        table = form.filled(outcomes, scores, scorer.postprocess)
        if scratch:
            write_table(table, scratch)
    return table, outcomes


def _score(files: Mapping[str, Path], scorer: Scorer, blend: Blend, channel: int | None, strict: bool) -> list[Scored]:
    predictor = Predictor(scorer, keep=["probabilities", *(["members"] if blend == "rank" else [])])
    results: list[Scored] = []
    with suppress(TimeoutError):
        results.extend(predictor.score_files(files, channel, strict))  # keeps those that came before the error
    order = {name: at for at, name in enumerate(files)}
    results.sort(key=lambda scored: order[scored.outcome.file])
    if len(results) < len(files):
        log.warning("Out of time: the last %d of %d files are not scored", len(files) - len(results), len(files))
    return results


def rank_blend(by_member: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[rows, M, C] to [rows, C]. A member is ranked over the rows that it scored; elsewhere it is NaN."""
    total = np.zeros(by_member[:, 0].shape)
    weight = np.zeros((len(by_member), 1))
    for member, share in enumerate(shares):
        rows = ~np.isnan(by_member[:, member]).any(axis=1)
        if rows.any():
            ranks = pl.DataFrame(by_member[rows, member], orient="row").select(pl.all().rank()).to_numpy()
            total[rows] += share * (ranks - 0.5) / rows.sum()
            weight[rows] += share
    return (total / weight).astype(np.float32)


class Paced(Scorer):
    """A model that uses only as many members, the heaviest first, as will finish by the deadline."""

    def __init__(self, model: Model, windows: int, deadline: float) -> None:
        self.classes = model.classes
        self.postprocess = model.postprocess
        self.sample_rate = model.sample_rate
        self.window_samples = model.window_samples
        self.lowest_rate = model.lowest_rate
        self.tail = model.tail
        self.reach_seconds = model.reach_seconds
        self.batch_windows = model.batch_windows
        self._model = model
        self._windows_left = windows
        self._deadline = deadline
        self._order = np.argsort(-model.shares, kind="stable").tolist()
        self._fewest = len(self._order)
        trial = np.random.default_rng(0).standard_normal((4, self.window_samples), np.float32)
        model.outputs(trial)  # compiles
        self._last = time.monotonic()
        model.outputs(trial)
        self._seconds = time.monotonic() - self._last
        self._work = len(trial) * len(self._order)
        self._last = time.monotonic()
        minutes = windows * self._seconds / len(trial) / 60
        log.info(
            f"Forecast: {windows} windows take about {minutes:.1f} minutes with all {len(self._order)} members, "
            f"and {(deadline - self._last) / 60:.1f} are left"
        )

    def outputs(self, windows: np.ndarray) -> Outputs:
        return self._model.outputs(windows)

    def shared_outputs(self, windows: np.ndarray, readings: Readings) -> Outputs:
        pace = self._seconds / self._work  # seconds for one member's window
        room = self._deadline - time.monotonic()
        if room < pace * len(windows):
            raise TimeoutError
        count = int(np.clip(room / (pace * max(self._windows_left, len(windows))), 1, len(self._order)))
        if count < self._fewest:
            self._fewest = count
            log.warning("Dropping members to meet the deadline: %d of %d are left", count, len(self._order))
        outputs = self._model.shared_outputs(windows, readings, self._order[:count])
        self._seconds = self._seconds + time.monotonic() - self._last
        self._last = time.monotonic()
        self._work += count * len(windows)
        self._windows_left -= len(windows)
        return outputs
