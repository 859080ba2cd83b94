"""The ranges of samples in which crops may start. An epoch draws one crop from each range."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from fastbird.feed.pool import Pool
from fastbird.intervals import repeated, union
from fastbird.labels.knowledge import TOUCHING_SECONDS, UNKNOWN

_BACKGROUND_WINDOWS = 6
_POINT_SECONDS = 0.02  # a label this short marks a moment, and repeating it would make a buzz
_SLIVER = 0.2  # of a window


class CropRanges(NamedTuple):
    recording: np.ndarray  # [N]
    earliest: np.ndarray  # [N] first sample of a crop
    latest: np.ndarray
    length: np.ndarray  # [N] of its crops: a window, or all of a shorter recording or checked stretch

    def where(self, wanted: np.ndarray) -> "CropRanges":
        return CropRanges(*(column[wanted] for column in self))


class _Stretches(NamedTuple):
    recording: np.ndarray  # [N]
    start: np.ndarray  # [N] sample in the recording
    end: np.ndarray


def joined(parts: Iterable[CropRanges]) -> CropRanges:
    return CropRanges(*map(np.concatenate, zip(*parts, strict=True)))


def whole(recordings: np.ndarray, samples: np.ndarray, window: int, parts: np.ndarray | None = None) -> CropRanges:
    """A range over each recording, or over each of its equal `parts`. `samples` has the whole pool's lengths."""
    parts = np.ones_like(recordings) if parts is None else parts
    place, part = repeated(parts)
    length = np.minimum(samples[recordings[place]], window)
    last = samples[recordings[place]] - length
    return CropRanges(recordings[place], last * part // parts[place], last * (part + 1) // parts[place], length)


def by_length(pool: Pool, number: int, window: int) -> CropRanges:
    """Ranges over a set's recordings, the more of them the longer a recording is."""
    recordings = pool.recordings(number)
    return whole(recordings, pool.samples, window, -(-pool.samples[recordings] // (_BACKGROUND_WINDOWS * window)))


def labelled(pool: Pool, number: int, window: int) -> CropRanges:
    """A range for each recording; or, with timed labels, one around each label and as many anywhere in the gaps."""
    data = pool.sets[number]
    recordings = pool.recordings(number)
    if data.spans is None:
        return whole(recordings, pool.samples, window)
    labels = _labels(pool, number)
    around = _around(labels, _usable_around(pool, number, labels), window)
    if data.manifest.labelling != "gaps absent":
        return around
    lengths = pool.samples[recordings]
    parts = np.rint(len(around.recording) * lengths / lengths.sum()).astype(np.int64).clip(1, -(-lengths // window))
    return joined([around, whole(recordings, pool.samples, window, parts)])


def tiled(pool: Pool, number: int, window: int) -> CropRanges:
    """Windows side by side over all that timed labels speak for, as `predict` would cut them. None overlaps another."""
    if pool.sets[number].manifest.labelling == "gaps absent":
        recordings = pool.recordings(number)
        usable = _Stretches(recordings, np.zeros_like(recordings), pool.samples[recordings])
    else:
        usable = _Stretches(*np.unique(_usable_around(pool, number, _labels(pool, number)), axis=1))
    lengths = usable.end - usable.start
    stretch, tile = repeated(np.maximum(np.ceil(lengths / window - _SLIVER).astype(np.int64), 1))
    starts = usable.start[stretch] + tile * window
    return CropRanges(usable.recording[stretch], starts, starts, np.minimum(usable.end[stretch] - starts, window))


def _labels(pool: Pool, number: int) -> _Stretches:
    """The stretches on which there is a verdict."""
    spans = pool.placed(number, pool.sets[number].verdicts).filter(pl.col("verdict") != UNKNOWN)
    spans = spans.select("recording", "start", "end").unique().sort("start", "end")
    recording, start, end = (column.to_numpy() for column in spans)
    return _Stretches(recording, start - pool.origins[recording], end - pool.origins[recording])


def _usable_around(pool: Pool, number: int, labels: _Stretches) -> _Stretches:
    """For each label, the audio that its crops may hold: its whole recording, or what was checked on either side."""
    lengths = pool.samples[labels.recording]
    if pool.sets[number].manifest.labelling == "gaps absent":
        return _Stretches(labels.recording, np.zeros_like(lengths), lengths)
    margin = np.where(labels.end - labels.start < _POINT_SECONDS * pool.sample_rate, pool.sample_rate // 2, 0)
    origins = pool.origins[labels.recording] + labels.recording * pool.sample_rate  # apart, so that none are joined
    starts = origins + np.maximum(labels.start - margin, 0)
    checked = union(starts, origins + np.minimum(labels.end + margin, lengths), TOUCHING_SECONDS * pool.sample_rate)
    own = np.searchsorted(checked.starts, starts, "right") - 1
    return _Stretches(labels.recording, checked.starts[own] - origins, checked.ends[own] - origins)


def _around(labels: _Stretches, usable: _Stretches, window: int) -> CropRanges:
    """The crops that hold a label whole. A long label counts once for each window of it."""
    label, piece = repeated(-(-(labels.end - labels.start) // window))
    first = labels.start[label] + piece * window
    last = np.minimum(first + window, labels.end[label])
    length = np.minimum(usable.end - usable.start, window)[label]
    lowest = usable.start[label]
    highest = usable.end[label] - length
    earliest = (last - window).clip(lowest, highest)
    # The last piece of a long label reaches back into it.
    latest = np.where(piece > 0, earliest, first.clip(lowest, highest))
    return CropRanges(labels.recording[label], earliest, latest, length)
