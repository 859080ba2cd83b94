"""Stretches: the ranges that crops may start in. An epoch is one crop of each."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastbird.feed.pool import Pool, repeated

_BACKGROUND_WINDOWS = 6


class Stretches(NamedTuple):
    recording: np.ndarray  # [N]
    earliest: np.ndarray  # [N] first sample of a crop
    latest: np.ndarray

    def where(self, wanted: np.ndarray) -> "Stretches":
        return Stretches(*(column[wanted] for column in self))


def joined(parts: Iterable[Stretches]) -> Stretches:
    return Stretches(*map(np.concatenate, zip(*parts, strict=True)))


def whole(recordings: np.ndarray, samples: np.ndarray, window: int, parts: np.ndarray | None = None) -> Stretches:
    """Each recording, or its equal `parts`. `samples` covers the whole pool."""
    parts = np.ones_like(recordings) if parts is None else parts
    place, part = repeated(parts)
    last = np.maximum(samples[recordings[place]] - window, 0)
    return Stretches(recordings[place], last * part // parts[place], last * (part + 1) // parts[place])


def by_length(pool: Pool, number: int, window: int) -> Stretches:
    """A set's recordings, each drawn as often as it is long."""
    recordings = pool.recordings(number)
    return whole(recordings, pool.samples, window, -(-pool.samples[recordings] // (_BACKGROUND_WINDOWS * window)))


def labelled(pool: Pool, number: int, window: int) -> Stretches:
    """One for each recording; or, with timed labels, one around each label and as many anywhere in the gaps."""
    data, recordings = pool.sets[number], pool.recordings(number)
    if data.spans is None:
        return whole(recordings, pool.samples, window)
    spans = pool.placed(number, data.spans).select("recording", "start", "end").unique().sort("start", "end")
    recording, start, end = (column.to_numpy() for column in spans)
    span, piece = repeated(-(-(end - start) // window))  # a long label counts once for each window
    recording, first = recording[span], start[span] + piece * window
    last = np.minimum(first + window, end[span])
    origin, room = pool.origins[recording], np.maximum(pool.samples[recording] - window, 0)
    # The last piece of a long label reaches back into it.
    earliest = (last - window - origin).clip(0, room)
    around = Stretches(recording, earliest, np.where(piece > 0, earliest, (first - origin).clip(0, room)))
    if data.manifest.labelling != "gaps absent":
        return around
    lengths = pool.samples[recordings]
    parts = np.rint(len(span) * lengths / lengths.sum()).astype(np.int64).clip(1, -(-lengths // window))
    return joined([around, whole(recordings, pool.samples, window, parts)])
