"""The first half of a trained front end, without torch."""

import numpy as np
import scipy.fft
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view


class MelPower:
    """Applies the stored window and filter bank. SciPy does so several times as fast as OpenVINO."""

    def __init__(self, window: np.ndarray, filters: np.ndarray, hop: int) -> None:
        """`window` is [n_fft], and `filters` is [mels, n_fft / 2 + 1]."""
        self._window = window
        self._filters = scipy.sparse.csr_array(filters)
        self._hop = hop

    def __call__(self, samples: np.ndarray) -> np.ndarray:  # [samples] to [1, mels, frames]
        padded = np.pad(samples, len(self._window) // 2, mode="reflect")
        frames = sliding_window_view(padded, len(self._window))[:: self._hop] * self._window
        parts = scipy.fft.rfft(frames, overwrite_x=True).view(np.float32)  # real and imaginary, in turn
        np.square(parts, out=parts)
        return (self._filters @ (parts[:, 0::2] + parts[:, 1::2]).T)[None]
