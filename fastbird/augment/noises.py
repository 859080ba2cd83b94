"""Adding noise to waveforms at a random signal-to-noise ratio."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastbird.augment.chance import chosen, uniform
from fastbird.augment.mixers import level_ratio
from fastbird.batch import LABELLED, Batch
from fastbird.errors import FastbirdError
from fastbird.recipe.transforms import NoiseSpec

_ROWS_A_NOISE = 16  # rows share their made-up noise, which would otherwise cost more than the mel


def add_noise(batch: Batch, spec: NoiseSpec) -> Batch:
    inputs = batch.inputs
    bank = _SOURCES[spec.kind](batch)  # [K, samples]
    picks = torch.randint(len(bank), (len(inputs), inputs.shape[1] // bank.shape[1]), device=inputs.device)
    noise, changed = bank[picks].flatten(1), chosen(inputs, spec.rows)
    alone = changed & chosen(inputs, spec.alone) & (batch.domain == LABELLED)[:, None]  # [B, 1]
    gains = changed * snr_gain(inputs, noise, uniform(inputs, spec.min_snr_db, spec.max_snr_db))
    return batch._replace(
        inputs=noise.mul_(gains).addcmul_(inputs, (~alone).to(inputs.dtype)),
        targets=batch.targets * ~alone,
        weights=torch.where(alone, 1, batch.weights),
        embedding=None if batch.embedding is None else batch.embedding * ~alone,
    )


def snr_gain(signal: Tensor, noise: Tensor, snr_db: Tensor | float) -> Tensor:
    return level_ratio(signal, noise) * 10 ** (-snr_db / 20)


def _white(batch: Batch) -> Tensor:
    rows, samples = batch.inputs.shape
    return torch.randn(-(-rows // _ROWS_A_NOISE), samples, device=batch.inputs.device)


def _shaped(batch: Batch, gains_at: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`gains_at` takes the white noise, and frequencies as shares of the highest."""
    white = _white(batch)
    spectrum = torch.fft.rfft(white)
    frequencies = torch.linspace(0, 1, spectrum.shape[1], device=white.device)
    return torch.fft.irfft(spectrum * gains_at(white, frequencies), white.shape[1])


def _pink(batch: Batch) -> Tensor:
    # Flat at the very bottom, or rumble that no mel band hears would hold most of the power.
    return _shaped(batch, lambda _, frequencies: frequencies.clamp(min=0.005).rsqrt())


def _band(batch: Batch) -> Tensor:
    def one_band(white: Tensor, frequencies: Tensor) -> Tensor:
        low = uniform(white, 0, 0.5)
        return (frequencies >= low) & (frequencies < low + uniform(white, 0.05, 0.5))

    return _shaped(batch, one_band)


def _clutter(batch: Batch) -> Tensor:
    """Made-up weather and insects: broad noise below a random limit, and a narrow band, each coming and going."""

    def below_a_limit(white: Tensor, frequencies: Tensor) -> Tensor:
        return frequencies.clamp(min=0.005).rsqrt() * (frequencies < uniform(white, 0.15, 0.9))

    def narrow(white: Tensor, frequencies: Tensor) -> Tensor:
        inside = (frequencies - uniform(white, 0.1, 0.7)).abs() < uniform(white, 0.002, 0.02)
        return inside * uniform(white, -4, 8).clamp(min=0)

    return _shaped(batch, below_a_limit) * _swell(batch) + _shaped(batch, narrow) * _swell(batch)


def _swell(batch: Batch) -> Tensor:
    """Gains that are mostly 1 and leap now and then: drops at the fastest, gusts at the slowest."""
    slow = _shaped(batch, lambda white, frequencies: (-frequencies / 10 ** uniform(white, -4, -2)).exp())
    return (uniform(slow, 0, 1.5) * (slow / slow.std(dim=1, keepdim=True) - 1).clamp(min=0)).exp()


def _background(batch: Batch) -> Tensor:
    if batch.noise is None:
        raise FastbirdError("background-noise needs batches from a recipe that lists it, with a set as `noise`.")
    return batch.noise


_SOURCES = {
    "gaussian-noise": _white,
    "pink-noise": _pink,
    "band-noise": _band,
    "clutter": _clutter,
    "background-noise": _background,
}
