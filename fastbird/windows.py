"""Cutting audio into the fixed-length windows that a model hears."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    start: int  # the row's first sample in its file
    end: int
    samples: np.ndarray  # [length] float32


def fill_out(samples: np.ndarray, length: int) -> np.ndarray:
    """Repeat a short clip up to `length`. Zeros would teach a model which clips were short."""
    return samples if len(samples) == length else np.resize(samples, length)


def cut_windows(blocks: Iterable[np.ndarray], length: int, hop: int, shortest: int) -> Iterator[Window]:
    """Windows every `hop` samples until the last sample is covered, holding only one block at a time.

    The last window may be short. It reaches back to hear at least `shortest` samples, because a few
    milliseconds repeated would be a buzz.
    """
    held = np.empty(0, np.float32)
    held_from = start = covered = 0
    for block in blocks:
        held = np.concatenate([held, block])
        while start + length <= held_from + len(held):
            covered = start + length
            yield Window(start, covered, held[start - held_from : covered - held_from])
            start += hop
        spent = max(0, start - shortest - held_from)
        held, held_from = held[spent:], held_from + spent
    total = held_from + len(held)
    if covered < total:
        yield Window(start, total, fill_out(held[-max(total - start, shortest) :], length))
