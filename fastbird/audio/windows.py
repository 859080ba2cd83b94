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


def centred(windows: np.ndarray, length: int) -> np.ndarray:
    """The middle `length` samples of the last axis."""
    return windows[..., (windows.shape[-1] - length) // 2 :][..., :length]


def covering_starts(samples: int, length: int) -> list[int]:
    """The starts of the fewest evenly spaced windows of `length` that cover so many `samples`."""
    return np.linspace(0, samples - length, -(-samples // length)).astype(int).tolist()


def covering(samples: np.ndarray, length: int) -> np.ndarray:  # to [windows, length]
    if len(samples) <= length:
        return fill_out(samples, length)[None]
    return np.stack([samples[start : start + length] for start in covering_starts(len(samples), length)])


def cut_windows(
    blocks: Iterable[np.ndarray], row: int, hop: int, shortest: int, length: int | None = None
) -> Iterator[Window]:
    """Rows every `hop` samples until the last sample is covered, holding only one block at a time.

    A window of `length` samples is centred on its row; past the file's ends, the row repeats. The last row
    may be short. It reaches back to hear at least `shortest` samples, because a few milliseconds repeated
    would be a buzz.
    """
    length = length or row
    before = (length - row) // 2
    after = length - row - before
    held = np.empty(0, np.float32)
    held_from = start = covered = 0

    def window_of_row() -> np.ndarray:
        first = max(0, min(start, covered - shortest)) - held_from
        end = covered - held_from
        left = held[max(0, first - before) : first]
        right = held[end : end + after]
        if len(left) + (end - first) + len(right) == length:
            return held[first - before : end + after]
        # Repeat the row across the whole window, then lay over it whatever real context there is.
        samples = held[first:end].take(np.arange(-before, row + after) % (end - first))
        samples[before - len(left) : before] = left
        samples[before + row : before + row + len(right)] = right
        return samples

    for block in blocks:
        held = np.concatenate([held, block])
        while start + row + after <= held_from + len(held):
            covered = start + row
            yield Window(start, covered, window_of_row())
            start += hop
        spent = max(0, start - shortest - before - held_from)
        held = held[spent:]
        held_from = held_from + spent
    while covered < held_from + len(held):
        covered = min(start + row, held_from + len(held))
        yield Window(start, covered, window_of_row())
        start += hop
