"""Each crop's targets and weights."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from fastbird.batch import LABELLED, UNLABELLED
from fastbird.errors import FastbirdError, some
from fastbird.feed.plan import Crops
from fastbird.feed.pool import Pool
from fastbird.files.scores import classes_of
from fastbird.intervals import Intervals, repeated
from fastbird.labels.taxonomy import class_numbers
from fastbird.recipe.schema import TargetsSpec
from fastbird.shards.side_tables import SideTable

log = logging.getLogger(__name__)

Role = Literal["main", "extra", "unlabelled", "noise"]  # of a set in the pool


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
            values = _scores(rows, classes, table)
        parts.setdefault(table.name, {})[number] = rows, values
    if len({values.shape[1] for _, values in parts.get("embeddings", {}).values()}) > 1:
        raise FastbirdError("The shard sets' embeddings differ in size. Annotate them with one teacher.")
    return Annotations(**{name: intervals_of(pool, of_sets) for name, of_sets in parts.items()})


def _scores(rows: pl.DataFrame, classes: Sequence[str], table: SideTable) -> np.ndarray:
    known = set(classes_of(rows))
    if not known & set(classes):
        raise FastbirdError(f"{table.path} scores none of the classes ({some(classes)}). Annotate again.")
    if unknown := [name for name in classes if name not in known]:
        log.warning("%s has no scores for %d classes: %s", table.path, len(unknown), some(unknown))
    values = np.full((rows.height, len(classes)), np.nan, np.float16)
    for at, name in enumerate(classes):
        if name in known:
            values[:, at] = rows[name].to_numpy()
    return values


class Labels(NamedTuple):
    """The fields of a `Batch` that follow its inputs."""

    targets: np.ndarray
    weights: np.ndarray
    domain: np.ndarray
    mixable: np.ndarray
    embedding: np.ndarray | None


class Targets:
    """Labels stay sparse, so that memory follows the recordings and not recordings times classes.

    Arrays in here have a spare last column, where the labels that are no class (-1) land.
    """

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
        index = pool.index
        sets = pool.sets
        self._primary = class_numbers(index["primary"], classes)
        self._secondary, self._absent = (_padded(index[name], classes) for name in ("secondary", "absent"))
        self._has_label = index["primary"].is_not_null().to_numpy() | (index["secondary"].list.len() > 0).to_numpy()
        self._is_single = (index["secondary"].list.len() == 0).to_numpy()
        self._only_absent = ~self._has_label & (index["absent"].list.len() > 0).to_numpy()

        self._is_labelled = np.array([role in ("main", "extra") for role in roles])  # [sets], as are the next
        self._is_timed = np.array([data.spans is not None for data in sets])
        # A set says nothing about a class that it does not list.
        self._checked = np.array([np.isin([*classes, ""], data.classes) for data in sets])
        self._set_weights = np.array([spec.extra_weight if role == "extra" else 1 for role in roles], np.float32)
        self._class_weights = np.where(np.isin(classes, spec.scored), spec.scored_weight, 1).astype(np.float32)
        spans = {
            number: (data.spans, class_numbers(data.spans["label"], classes))
            for number, data in enumerate(sets)
            if data.spans is not None
        }
        self._spans = intervals_of(pool, spans) if spans else None

    def __call__(self, crops: Crops) -> Labels:
        spec = self._spec
        notes = self._annotations
        sets = self._pool.set_of[crops.recording]
        starts = self._pool.origins[crops.recording] + crops.start
        ends = starts + crops.length
        labelled = self._is_labelled[sets]
        targets, weights = self._from_labels(crops.recording, starts, ends)
        if spec.classes == "any-call":
            targets = targets.max(axis=1, keepdims=True)
            weights = (~self._only_absent[crops.recording, None]).astype(np.float32)
        else:
            targets = targets[:, :-1]
            weights = weights[:, :-1] * self._class_weights
        weights *= (self._set_weights[sets] * labelled)[:, None]
        targets *= labelled[:, None]
        if notes.calls and spec.call_weights:
            weights *= np.where(targets.any(axis=1), _mean(notes.calls, starts, ends), 1)[:, None]
        if notes.scores:
            soft = _greatest(notes.scores, starts, ends)
            targets += np.where(labelled[:, None] & ~np.isnan(soft), spec.soft * (soft - targets), 0)
            pseudo = slice(len(sets) - crops.noise - crops.soundscapes, len(sets) - crops.noise)
            targets[pseudo] = np.nan_to_num(soft[pseudo])
            weights[pseudo] = self._class_weights
        mixable = self._is_single[crops.recording] | (spec.mixable == "all")
        if spec.mixable == "single-species":
            mixable = np.where(self._is_timed[sets], (targets > 0).sum(axis=1) <= 1, mixable)
        mixable[: round(spec.unmixed * (len(sets) - crops.noise - crops.soundscapes))] = False
        embedding = None
        if notes.embeddings:
            nearest = notes.embeddings.nearest(starts, ends)
            embedding = notes.embeddings.values[nearest] * (nearest >= 0)[:, None]
        domain = np.where(labelled, LABELLED, UNLABELLED)
        return Labels(np.ascontiguousarray(targets), np.ascontiguousarray(weights), domain, mixable, embedding)

    def _from_labels(
        self, recordings: np.ndarray, starts: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        sets = self._pool.set_of[recordings]
        rows = np.arange(len(recordings))
        shape = len(rows), self._checked.shape[1]
        secondary, absent = (_marked(labels[recordings], shape) for labels in (self._secondary, self._absent))
        secondary &= ~self._is_timed[sets, None]
        if frames := self._annotations.frames:
            secondary &= _overlapped(frames, starts, ends, shape)
        certain = _overlapped(self._spans, starts, ends, shape) if self._spans else np.zeros(shape, bool)
        certain[rows, self._primary[recordings]] = True
        # The spare column says whether a focal recording has any bird, be it a class or not.
        secondary[:, -1] = False
        certain[:, -1] = self._has_label[recordings] & ~self._is_timed[sets]
        targets = np.where(certain, 1, secondary * self._spec.secondary)
        weights = np.where(secondary & ~certain, self._spec.secondary_weight, 1)
        checked = np.where(self._only_absent[recordings, None], absent, self._checked[sets])
        return targets.astype(np.float32), (weights * checked).astype(np.float32)


def _padded(lists: pl.Series, classes: Sequence[str]) -> np.ndarray:
    """[recordings, longest] class numbers, padded with -1."""
    counts = lists.list.len().to_numpy().astype(np.int64)
    numbers = np.full((len(counts), counts.max()), -1, np.int32)
    numbers[repeated(counts)] = class_numbers(lists.filter(counts > 0).explode(), classes)
    return numbers


def _marked(numbers: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    marks = np.zeros(shape, bool)
    np.put_along_axis(marks, numbers, True, axis=1)
    return marks


def _overlapped(labels: Intervals, starts: np.ndarray, ends: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    marks = np.zeros(shape, bool)
    found = labels.overlaps(starts, ends)
    marks[found.query, labels.values[found.interval]] = True
    return marks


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
