"""The crop plan: which samples form each batch, as a pure function of seed, step and rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastbird.feed.crop_ranges import CropRanges
from fastbird.feed.pool import Pool
from fastbird.intervals import Intervals

_ROWS_A_NOISE_CROP = 4


class Crops(NamedTuple):
    recording: np.ndarray  # [B] rows of the pool
    start: np.ndarray  # [B] first sample
    length: np.ndarray  # [B] less than `window` where the recording, or its checked stretch, is
    window: int
    # The last rows are material for transforms: soundscapes, then noise.
    soundscapes: int = 0
    noise: int = 0

    def where(self, rows: np.ndarray) -> "Crops":
        return Crops(self.recording[rows], self.start[rows], self.length[rows], self.window)


def crops_at(recordings: np.ndarray, starts: np.ndarray, samples: np.ndarray, window: int) -> Crops:
    """Crops from `starts` on, as long as `window` or as their recording. `samples` has the whole pool's lengths."""
    return Crops(recordings, starts, np.minimum(samples[recordings], window), window)


Placement = Callable[[CropRanges, np.random.Generator], np.ndarray]  # a start for each range


def anywhere(ranges: CropRanges, random: np.random.Generator) -> np.ndarray:
    return random.integers(ranges.earliest, ranges.latest, endpoint=True)


def aligned(pool: Pool, window: int, windows: Intervals | None) -> Placement:
    """Each crop moves to be centred on the nearest of a teacher's `windows`, if there are any."""
    if windows is None:
        return anywhere

    def place(ranges: CropRanges, random: np.random.Generator) -> np.ndarray:
        starts = anywhere(ranges, random)
        origins = pool.origins[ranges.recording]
        nearest = windows.nearest(origins + starts, origins + starts + ranges.length)
        centred = (windows.starts[nearest] + windows.ends[nearest] - window) // 2 - origins
        return np.where(nearest < 0, starts, centred.clip(ranges.earliest, ranges.latest))

    return place


class Draws:
    """An endless list of crops: one from each range in a new order, epoch after epoch.

    With `repeats` [ranges], an epoch draws from each range that often, rounded up or down by chance.
    """

    def __init__(
        self,
        ranges: CropRanges,
        seed: int,
        stream: int = 0,
        placement: Placement = anywhere,
        repeats: np.ndarray | None = None,
    ) -> None:
        self._repeats = repeats
        self._length = len(ranges.recording) if repeats is None else round(repeats.sum())
        self._ranges = ranges
        self._seed = seed
        self._stream = stream
        self._placement = placement
        self._epoch = lru_cache(maxsize=2)(self._draw_epoch)

    def __len__(self) -> int:
        return self._length

    def at(self, places: np.ndarray) -> np.ndarray:
        """The crops at these places of the list, as [3, places]: their recordings, starts and lengths."""
        epochs, within = np.divmod(places, len(self))
        drawn = [self._epoch(int(epoch))[:, within[epochs == epoch]] for epoch in np.unique(epochs)]
        return np.concatenate([np.empty((3, 0), np.int64), *drawn], axis=1)

    def _draw_epoch(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, epoch, 0, self._stream])
        order = random.permutation(len(self._ranges.recording))
        if self._repeats is not None:
            ends = self._repeats[order].cumsum()
            points = (np.arange(len(self)) + random.random()) * ends[-1] / len(self)
            order = random.permutation(order[np.searchsorted(ends, points)])
        shuffled = self._ranges.where(order)
        return np.stack([shuffled.recording, self._placement(shuffled, random), shuffled.length])


@dataclass(frozen=True)
class CropPlan:
    """Which crops form each step's batch. Epochs run on into each other, so that every batch is full."""

    labelled: Draws
    window: int
    batch_size: int
    unlabelled: Draws | None = None
    unlabelled_share: float = 0.0
    soundscapes: Draws | None = None
    noise: Draws | None = None

    @property
    def labelled_rows(self) -> int:
        return self.batch_size - round(self.batch_size * self.unlabelled_share)

    def steps_for(self, epochs: int) -> int:
        return -(-epochs * len(self.labelled) // self.labelled_rows)

    def epochs_after(self, steps: int) -> int:
        return steps * self.labelled_rows // len(self.labelled)

    def crops(self, step: int, rank: int = 0, ranks: int = 1) -> Crops:
        """This rank's share of the step's batch."""
        rows = np.arange(rank, self.batch_size, ranks)
        split = self.labelled_rows
        noise_rows = -(-len(rows) // _ROWS_A_NOISE_CROP) if self.noise else 0
        parts = [self.labelled.at(step * split + rows[rows < split])]
        if self.unlabelled:
            parts.append(self.unlabelled.at(step * (self.batch_size - split) + rows[rows >= split] - split))
        if self.soundscapes:
            parts.append(self.soundscapes.at(step * self.batch_size + rows))
        if self.noise:
            parts.append(self.noise.at((step * ranks + rank) * noise_rows + np.arange(noise_rows)))
        recordings, starts, lengths = np.concatenate(parts, axis=1)
        return Crops(recordings, starts, lengths, self.window, len(rows) if self.soundscapes else 0, noise_rows)
