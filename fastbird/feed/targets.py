"""Each crop's targets and weights."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from fastbird.batch import LABELLED, UNLABELLED
from fastbird.errors import FastbirdError, some
from fastbird.feed.crop_labels import CropLabels, Verdicts
from fastbird.feed.plan import Crops
from fastbird.feed.pool import Pool
from fastbird.files.scores import classes_of
from fastbird.intervals import Intervals
from fastbird.labels.taxonomy import Names, class_numbers
from fastbird.recipe.schema import TargetsSpec
from fastbird.shards.side_tables import SideTable

log = logging.getLogger(__name__)

Role = Literal["main", "extra", "unlabelled", "noise", "validation"]  # of a set in the pool


class Annotations(NamedTuple):
    calls: Intervals | None = None  # values are [N] probabilities
    frames: Intervals | None = None  # [N] class numbers, where a secondary label is heard
    scores: Intervals | None = None  # [N, C], NaN for a class that the teacher does not know
    embeddings: Intervals | None = None  # [N, E]


def intervals_of(pool: Pool, parts: Mapping[int, tuple[pl.DataFrame, np.ndarray]]) -> Intervals:
    """From each set's rows of file, start and end, and their values."""
    placed = [
        (pool.placed(number, rows.select("file", "start", "end").with_row_index("row")), values)
        for number, (rows, values) in parts.items()
    ]
    starts, ends = (np.concatenate([rows[name].to_numpy() for rows, _ in placed]) for name in ("start", "end"))
    return Intervals(starts, ends, np.concatenate([values[rows["row"].to_numpy()] for rows, values in placed]))


def load_annotations(
    pool: Pool, tables: Sequence[tuple[int, SideTable]], classes: Sequence[str], frame_threshold: float | None
) -> Annotations:
    """`tables` come with the numbers of their sets."""
    parts: dict[str, dict[int, tuple[pl.DataFrame, np.ndarray]]] = {}
    for number, table in tables:
        rows = table.read()
        if table.name == "calls":
            values = rows["call"].to_numpy()
        elif table.name == "frames":
            rows = rows.filter(pl.col("score") >= frame_threshold)
            values = class_numbers(rows["label"], classes)
        elif table.name == "embeddings":
            values = rows["embedding"].to_numpy()
        else:
            values = _scores(rows, classes, Names(pool.sets[0].manifest.taxonomy), table)
        parts.setdefault(table.name, {})[number] = rows, values
    if len({values.shape[1] for _, values in parts.get("embeddings", {}).values()}) > 1:
        raise FastbirdError("The shard sets' embeddings differ in size. Annotate them with one teacher.")
    return Annotations(**{name: intervals_of(pool, of_sets) for name, of_sets in parts.items()})


def _scores(rows: pl.DataFrame, classes: Sequence[str], names: Names, table: SideTable) -> np.ndarray:
    given = classes_of(rows)
    known = {ours: name for name, ours in names.translation(given).items()} | dict(zip(given, given, strict=True))
    if known.keys().isdisjoint(classes):
        raise FastbirdError(f"{table.path} scores none of the classes ({some(classes)}). Annotate again.")
    if unknown := [name for name in classes if name not in known]:
        log.warning("%s has no scores for %d classes: %s", table.path, len(unknown), some(unknown))
    values = np.full((rows.height, len(classes)), np.nan, np.float16)
    for at, name in enumerate(classes):
        if name in known:
            values[:, at] = rows[known[name]].to_numpy()
    return values


class Labels(NamedTuple):
    """The fields of a `Batch` that follow its inputs."""

    targets: np.ndarray
    weights: np.ndarray
    domain: np.ndarray
    mixable: np.ndarray
    embedding: np.ndarray | None


class Targets:
    """Turns what is known of each crop into the targets and weights that the recipe asks for."""

    def __init__(
        self,
        pool: Pool,
        roles: Sequence[Role],
        classes: Sequence[str],
        spec: TargetsSpec,
        annotations: Annotations | None = None,
    ) -> None:
        self._pool = pool
        self._spec = spec
        self._annotations = annotations or Annotations()
        self._labels = CropLabels(pool, classes)
        self._is_single = (pool.index["secondary"].list.len() == 0).to_numpy()  # [recordings]
        self._is_labelled = np.array([role in ("main", "extra") for role in roles])  # [sets]
        self._set_weights = np.array([spec.extra_weight if role == "extra" else 1 for role in roles], np.float32)
        scored = np.isin(classes, spec.scored) if spec.classes == "species" else np.zeros(1, bool)
        self._class_weights = np.where(scored, spec.scored_weight, 1).astype(np.float32)

    def verdicts(self, crops: Crops) -> Verdicts:
        return self._labels.of_any_call(crops) if self._spec.classes == "any-call" else self._labels.of_species(crops)

    def __call__(self, crops: Crops) -> Labels:
        sets = self._pool.set_of[crops.recording]
        is_labelled = self._is_labelled[sets]
        starts = self._pool.origins[crops.recording] + crops.start
        ends = starts + crops.length
        targets, weights = self._from_labels(crops, starts, ends)
        targets *= is_labelled[:, None]
        weights *= self._class_weights * (self._set_weights[sets] * is_labelled)[:, None]
        if (calls := self._annotations.calls) and self._spec.call_weights:
            weights *= np.where(targets.any(axis=1), _mean(calls, starts, ends), 1)[:, None]
        if scores := self._annotations.scores:
            self._add_teachers_scores(crops, targets, weights, _greatest(scores, starts, ends))
        domain = np.where(is_labelled, LABELLED, UNLABELLED)
        return Labels(targets, weights, domain, self._mixable(crops, targets), self._embeddings(starts, ends))

    def _from_labels(self, crops: Crops, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        present, secondary, known = self.verdicts(crops)
        if (frames := self._annotations.frames) and self._spec.classes == "species":
            secondary = secondary & _overlapped(frames, starts, ends, secondary.shape[1])
        targets = np.where(present, 1, secondary * self._spec.secondary)
        weights = np.where(secondary & ~present, self._spec.secondary_weight, 1) * known
        return np.ascontiguousarray(targets, np.float32), np.ascontiguousarray(weights, np.float32)

    def _add_teachers_scores(self, crops: Crops, targets: np.ndarray, weights: np.ndarray, scores: np.ndarray) -> None:
        """In place: labelled rows move towards the scores, and soundscapes take them as pseudo-labels."""
        is_labelled = self._is_labelled[self._pool.set_of[crops.recording], None]
        targets += np.where(is_labelled & ~np.isnan(scores), self._spec.soft * (scores - targets), 0)
        noise_from = len(targets) - crops.noise
        soundscapes = slice(noise_from - crops.soundscapes, noise_from)
        targets[soundscapes] = np.nan_to_num(scores[soundscapes])
        weights[soundscapes] = self._class_weights * ~np.isnan(scores[soundscapes])

    def _mixable(self, crops: Crops, targets: np.ndarray) -> np.ndarray:
        mixable = np.ones(len(targets), bool)
        if self._spec.mixable == "single-species":
            has_one = (targets > 0).sum(axis=1) <= 1
            mixable = np.where(self._labels.is_timed[crops.recording], has_one, self._is_single[crops.recording])
        own_rows = len(targets) - crops.noise - crops.soundscapes
        mixable[: round(self._spec.unmixed * own_rows)] = False
        return mixable

    def _embeddings(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray | None:
        if not (windows := self._annotations.embeddings):
            return None
        nearest = windows.nearest(starts, ends)
        return windows.values[nearest] * (nearest >= 0)[:, None]


def _overlapped(labels: Intervals, starts: np.ndarray, ends: np.ndarray, classes: int) -> np.ndarray:
    """[B, classes]: the class numbers among `labels` that each crop overlaps."""
    marks = np.zeros((len(starts), classes + 1), bool)  # the last column takes what is no class
    found = labels.overlaps(starts, ends)
    marks[found.query, labels.values[found.interval]] = True
    return marks[:, :-1]


def _mean(windows: Intervals, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Of the windows' values over each crop; 1 where there is none."""
    crop, interval, shared = windows.overlaps(starts, ends)
    total, length = (np.bincount(crop, part, len(starts)) for part in (shared * windows.values[interval], shared))
    return np.divide(total, length, out=np.ones(len(starts)), where=length > 0)


def _greatest(windows: Intervals, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[B, C] over the windows that a crop shares at least half with; NaN where there is none."""
    crop, interval, shared = windows.overlaps(starts, ends)
    enough = 2 * shared >= np.minimum(windows.ends[interval] - windows.starts[interval], (ends - starts)[crop])
    found = np.full((len(starts), windows.values.shape[1]), np.nan, np.float32)
    np.fmax.at(found, crop[enough], windows.values[interval[enough]].astype(np.float32))
    return found
