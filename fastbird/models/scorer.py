"""What the predictor needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fastbird.errors import FastbirdError
from fastbird.models.frames import Readings
from fastbird.recipe.postprocessing import PostprocessSpec

ROW_SECONDS = 5

# Always "probabilities" [B, C]. Also any of "embeddings" [B, E], "members" [B, M, C] and "frames" [B, T, C].
Outputs = dict[str, np.ndarray]


class Scorer(ABC):
    classes: list[str]
    sample_rate: int
    window_samples: int
    identity: str  # differs between any two scorers that could give different scores
    postprocess: Sequence[PostprocessSpec] = ()
    learnt: frozenset[str] = frozenset()  # entries for the recordings behind its weights
    lowest_rate = 0  # of audio that it can score
    # How a short last row fills its window: by repeating, by reaching back to end with the file, or with silence.
    tail: Literal["repeat", "align", "pad"] = "repeat"
    reach_seconds = 0.0  # how far from its own row a pass can score others
    name: str | None = None  # for people
    band: tuple[float, float] | None = None  # that it hears, in Hz, if not all
    is_on_gpu = False  # so the cores are free to decode
    batch_windows = 64  # that it is best given at once

    @property
    def row_samples(self) -> int:
        """The length of a row of scores. A longer window is context around the row."""
        return min(self.window_samples, ROW_SECONDS * self.sample_rate)

    @abstractmethod
    def outputs(self, windows: np.ndarray) -> Outputs:
        """All that the model gives for [B, window_samples] of float32."""

    def shared_outputs(self, windows: np.ndarray, readings: Readings) -> Outputs:
        """As `outputs`, but rows within `reach_seconds` of each other may be read from one pass."""
        return self.outputs(windows)

    def score(self, windows: np.ndarray) -> np.ndarray:
        """[B, window_samples] at `sample_rate` to probabilities [B, classes], before any post-processing."""
        if windows.ndim != 2 or windows.shape[1] != self.window_samples or not len(windows):
            raise FastbirdError(f"Windows must have the shape [B, {self.window_samples}], not {list(windows.shape)}.")
        return self.outputs(windows.astype(np.float32, copy=False))["probabilities"]
