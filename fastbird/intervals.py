"""Which intervals of time overlap which: labels and crops in training, labels and windows in `evaluate`."""

from typing import NamedTuple

import numpy as np


class Overlaps(NamedTuple):
    query: np.ndarray  # [pairs]
    interval: np.ndarray
    length: np.ndarray  # that the two share


class Intervals:
    """Intervals of one axis, each with a value. Queries are intervals too, given as `starts` and `ends`."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray, values: np.ndarray) -> None:
        order = np.argsort(starts, kind="stable")
        self.starts = starts[order]
        self.ends = ends[order]
        self.values = values[order]
        self._reach = np.maximum.accumulate(self.ends)

    def overlaps(self, starts: np.ndarray, ends: np.ndarray) -> Overlaps:
        first = np.searchsorted(self._reach, starts, "right")
        query, within = repeated(np.maximum(np.searchsorted(self.starts, ends) - first, 0))
        interval = first[query] + within
        shared = np.minimum(ends[query], self.ends[interval]) - np.maximum(starts[query], self.starts[interval])
        return Overlaps(query[shared > 0], interval[shared > 0], shared[shared > 0])

    def nearest(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """For each query, the overlapping interval whose centre is nearest to its own, or -1."""
        query, interval, _ = self.overlaps(starts, ends)
        distance = np.abs(self.starts[interval] + self.ends[interval] - starts[query] - ends[query])
        order = np.lexsort((distance, query))
        queries, first = np.unique(query[order], return_index=True)
        found = np.full(len(starts), -1)
        found[queries] = interval[order][first]
        return found


def repeated(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each place `counts` times, and which repeat it is: [2, 0, 1] gives [0, 0, 2] and [0, 1, 0]."""
    places = np.repeat(np.arange(len(counts)), counts)
    return places, np.arange(len(places)) - (counts.cumsum() - counts)[places]


def union(starts: np.ndarray, ends: np.ndarray, touching: float = 0) -> Intervals:
    """The stretches that the intervals cover, joined where they are at most `touching` apart."""
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    reach = np.maximum.accumulate(ends[order])
    is_first = np.append(True, starts[1:] > reach[:-1] + touching)[: len(starts)]
    is_last = np.roll(is_first, -1)
    return Intervals(starts[is_first], reach[is_last], np.arange(is_first.sum()))
