"""The ranges of samples in which crops may start. An epoch draws one crop from each range."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastbird.feed.pool import Pool
from fastbird.intervals import repeated

_BACKGROUND_WINDOWS = 6


class CropRanges(NamedTuple):
    recording: np.ndarray  # [N]
    earliest: np.ndarray  # [N] first sample of a crop
    latest: np.ndarray

    def where(self, wanted: np.ndarray) -> "CropRanges":
        return CropRanges(*(column[wanted] for column in self))


def joined(parts: Iterable[CropRanges]) -> CropRanges:
    return CropRanges(*map(np.concatenate, zip(*parts, strict=True)))


def whole(recordings: np.ndarray, samples: np.ndarray, window: int, parts: np.ndarray | None = None) -> CropRanges:
    """A range over each recording, or over each of its equal `parts`. `samples` has the whole pool's lengths."""
    parts = np.ones_like(recordings) if parts is None else parts
    place, part = repeated(parts)
    last = np.maximum(samples[recordings[place]] - window, 0)
    return CropRanges(recordings[place], last * part // parts[place], last * (part + 1) // parts[place])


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
    spans = pool.placed(number, data.spans).select("recording", "start", "end").unique().sort("start", "end")
    recording, start, end = (column.to_numpy() for column in spans)
    span, piece = repeated(-(-(end - start) // window))  # a long label counts once for each window
    recording = recording[span]
    first = start[span] + piece * window
    last = np.minimum(first + window, end[span])
    origin = pool.origins[recording]
    room = np.maximum(pool.samples[recording] - window, 0)
    # The last piece of a long label reaches back into it.
    earliest = (last - window - origin).clip(0, room)
    around = CropRanges(recording, earliest, np.where(piece > 0, earliest, (first - origin).clip(0, room)))
    if data.manifest.labelling != "gaps absent":
        return around
    lengths = pool.samples[recordings]
    parts = np.rint(len(span) * lengths / lengths.sum()).astype(np.int64).clip(1, -(-lengths // window))
    return joined([around, whole(recordings, pool.samples, window, parts)])
