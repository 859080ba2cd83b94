"""Each crop's targets and weights."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from fastbird.batch import LABELLED, UNLABELLED
from fastbird.feed.annotations import Annotations, intervals_of
from fastbird.feed.plan import Crops
from fastbird.feed.pool import Intervals, Pool, repeated
from fastbird.labels.taxonomy import class_numbers
from fastbird.recipe.schema import TargetsSpec

Role = Literal["main", "extra", "unlabelled", "noise"]  # of a set in the pool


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
        self._pool, self._spec, self._annotations = pool, spec, annotations or Annotations()
        index, sets = pool.index, pool.sets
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
        spec, notes, sets = self._spec, self._annotations, self._pool.set_of[crops.recording]
        starts = self._pool.origins[crops.recording] + crops.start
        ends, labelled = starts + crops.length, self._is_labelled[sets]
        targets, weights = self._from_labels(crops.recording, starts, ends)
        if spec.classes == "any-call":
            targets = targets.max(axis=1, keepdims=True)
            weights = (~self._only_absent[crops.recording, None]).astype(np.float32)
        else:
            targets, weights = targets[:, :-1], weights[:, :-1] * self._class_weights
        weights *= (self._set_weights[sets] * labelled)[:, None]
        targets *= labelled[:, None]
        if notes.calls and spec.call_weights:
            weights *= np.where(targets.any(axis=1), _mean(notes.calls, starts, ends), 1)[:, None]
        if notes.scores:
            soft = _greatest(notes.scores, starts, ends)
            targets += np.where(labelled[:, None] & ~np.isnan(soft), spec.soft * (soft - targets), 0)
            pseudo = slice(len(sets) - crops.noise - crops.soundscapes, len(sets) - crops.noise)
            targets[pseudo], weights[pseudo] = np.nan_to_num(soft[pseudo]), self._class_weights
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
        sets, rows = self._pool.set_of[recordings], np.arange(len(recordings))
        shape = len(rows), self._checked.shape[1]
        secondary, absent = (_marked(labels[recordings], shape) for labels in (self._secondary, self._absent))
        secondary &= ~self._is_timed[sets, None]
        if frames := self._annotations.frames:
            secondary &= _overlapped(frames, starts, ends, shape)
        certain = _overlapped(self._spans, starts, ends, shape) if self._spans else np.zeros(shape, bool)
        certain[rows, self._primary[recordings]] = True
        # The spare column says whether a focal recording has any bird, be it a class or not.
        secondary[:, -1], certain[:, -1] = False, self._has_label[recordings] & ~self._is_timed[sets]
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
    marks, found = np.zeros(shape, bool), labels.overlaps(starts, ends)
    marks[found.crop, labels.values[found.interval]] = True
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
