"""A recipe's front end, fitted to another band or a shorter window."""

import math
from typing import Any

from fastbird.audio.band import Band
from fastbird.errors import FastbirdError
from fastbird.recipe.networks import FrontendSpec

_FEWEST_FRAMES = 96
_WANTED_MELS = 48
_FEWEST_MELS = 8
_BIRDS_TOP_HZ = 16_000
_BINS_A_MEL = 0.75  # at the least, so that no filter falls between two bins


def fitted_frontend(usual: FrontendSpec, sample_rate: int, seconds: float, band: Band | None) -> dict[str, Any]:
    """Overrides that keep the recipe's resolution where they can. Higher calls are shorter, and get shorter frames."""
    low_hz, high_hz = band or (usual.f_min, min(usual.top_hz, sample_rate / 2))
    samples = round(seconds * sample_rate)
    hop_seconds = usual.hop / usual.sample_rate * min(1, _BIRDS_TOP_HZ / high_hz)
    hop = max(1, min(round(hop_seconds * sample_rate), samples // _FEWEST_FRAMES))

    def mels_with(n_fft: int) -> int:
        narrowest = _mel(low_hz + _BINS_A_MEL * sample_rate / n_fft) - _mel(low_hz)
        return min(usual.n_mels, int((_mel(high_hz) - _mel(low_hz)) / narrowest) - 1)

    n_fft = max(16, 2 ** round(math.log2(hop * usual.n_fft / usual.hop)))
    while mels_with(n_fft) < min(usual.n_mels, _WANTED_MELS) and 2 * n_fft <= samples // 4:
        n_fft *= 2
    if mels_with(n_fft) < min(usual.n_mels, _FEWEST_MELS):
        raise FastbirdError(
            f"A window of {seconds:g} s cannot resolve {low_hz:g} to {high_hz:g} Hz. Widen one of them."
        )
    values = {"sample_rate": sample_rate, "n_fft": n_fft, "hop": hop, "n_mels": mels_with(n_fft)}
    values |= {"f_min": low_hz, "f_max": high_hz} if band or high_hz < usual.top_hz else {}  # type: ignore[dict-item]
    return {f"frontend.{key}": value for key, value in values.items()}


def _mel(hz: float) -> float:
    return math.log1p(hz / 700)
