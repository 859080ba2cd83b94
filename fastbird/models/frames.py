"""Rows of scores from a sound-event model's frames, so that one pass over a long window scores several rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

_CONTEXT_SECONDS = 2.5  # on either side of a pass's rows, so that neighbouring passes overlap


class Readings(NamedTuple):
    """Where each row is read from. A model without frames scores each row by its own window."""

    window: np.ndarray  # [rows] which of the batch's windows
    span: np.ndarray  # [rows, 2] start and end, in seconds from that window's centre

    @classmethod
    def own(cls, count: int, row_seconds: float) -> "Readings":
        return cls(np.arange(count), np.tile([-row_seconds / 2, row_seconds / 2], (count, 1)))

    @property
    def passes(self) -> np.ndarray:
        """The windows that must be run."""
        return np.unique(self.window)

    def by_row(self, by_pass: np.ndarray) -> np.ndarray:
        return by_pass[np.searchsorted(self.passes, self.window)]


def reach_of(window_seconds: float, row_seconds: float) -> float:
    """How far a row may lie from a window's own and still be read from it, in seconds."""
    return max(0.0, (window_seconds - row_seconds) / 2 - _CONTEXT_SECONDS)


def row_probabilities(frame_logits: np.ndarray, window_seconds: float, readings: Readings) -> np.ndarray:
    """The head's attention pooling, over each row's own frames. [passes, 2, frames, C] to [rows, C]."""
    logits, attention = readings.by_row(frame_logits).swapaxes(0, 1)  # [rows, frames, C] each
    edges = np.linspace(-window_seconds / 2, window_seconds / 2, logits.shape[1] + 1)
    overlap = np.minimum(edges[1:], readings.span[:, 1:]) - np.maximum(edges[:-1], readings.span[:, :1])
    with np.errstate(divide="ignore"):
        weights = softmax(attention + np.log(overlap.round(6).clip(0))[..., None], axis=1)
    return expit((weights * logits).sum(axis=1)).astype(np.float32)
