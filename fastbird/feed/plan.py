"""The crop plan: which samples form each batch, as a pure function of seed, step and rank."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np


class Crops(NamedTuple):
    recording: np.ndarray  # [B] rows of the index
    start: np.ndarray  # [B] first sample
    length: np.ndarray  # [B] less than `window` where the recording is
    window: int


def first_crops(recordings: np.ndarray, samples: np.ndarray, window: int) -> Crops:
    """The opening of each recording, as validation hears it. `samples` covers the whole index."""
    return Crops(recordings, np.zeros_like(recordings), np.minimum(samples[recordings], window), window)


class CropPlan:
    """An epoch is one random crop of each recording. Epochs run on, so that every batch is full."""

    def __init__(
        self, recordings: np.ndarray, samples: np.ndarray, window: int, batch_size: int, seed: int
    ) -> None:
        self.recordings, self.window, self.batch_size, self.seed = recordings, window, batch_size, seed
        self._samples = samples
        self._epoch = lru_cache(maxsize=2)(self._draw_epoch)

    def steps_for(self, epochs: int) -> int:
        return -(-epochs * len(self.recordings) // self.batch_size)

    def epochs_after(self, steps: int) -> int:
        return steps * self.batch_size // len(self.recordings)

    def crops(self, step: int, rank: int = 0, ranks: int = 1) -> Crops:
        """This rank's share of the step's batch."""
        places = step * self.batch_size + np.arange(rank, self.batch_size, ranks)
        epochs, within = np.divmod(places, len(self.recordings))
        drawn = [self._epoch(int(epoch))[:, within[epochs == epoch]] for epoch in np.unique(epochs)]
        recording, start = np.concatenate(drawn, axis=1)
        return Crops(recording, start, np.minimum(self._samples[recording], self.window), self.window)

    def _draw_epoch(self, epoch: int) -> np.ndarray:
        """[2, recordings]: the recordings in order, and their crops' starts."""
        random = np.random.default_rng([self.seed, epoch])
        order = random.permutation(self.recordings)
        last_start = np.maximum(self._samples[order] - self.window, 0)
        return np.stack([order, random.integers(0, last_start, endpoint=True)])
