"""Adding noise to waveforms at a random signal-to-noise ratio."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fastbird.augment.chance import chosen, uniform
from fastbird.augment.mixers import level_ratio
from fastbird.batch import LABELLED, Batch
from fastbird.errors import FastbirdError
from fastbird.recipe.transforms import NoiseSpec

_ROWS_A_NOISE = 16  # rows share their made-up noise, which would otherwise cost more than the mel
_SWELL_SLOWDOWN = 32  # samples for each drawn gain


def add_noise(batch: Batch, spec: NoiseSpec) -> Batch:
    inputs = batch.inputs
    bank = _SOURCES[spec.kind](batch)  # [K, samples]
    picks = torch.randint(len(bank), (len(inputs), inputs.shape[1] // bank.shape[1]), device=inputs.device)
    noise = bank[picks].flatten(1)
    changed = chosen(inputs, spec.rows)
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


def _white(batch: Batch, slowdown: int = 1) -> Tensor:
    rows, samples = batch.inputs.shape
    return torch.randn(-(-rows // _ROWS_A_NOISE), -(-samples // slowdown), device=batch.inputs.device)


def _shaped(white: Tensor, gains_at: Callable[[Tensor], Tensor]) -> Tensor:
    """`gains_at` takes frequencies as shares of the highest. Its leading axes give several noises at once."""
    spectrum = torch.fft.rfft(white)
    frequencies = torch.linspace(0, 1, spectrum.shape[1], device=white.device)
    return torch.fft.irfft(spectrum * gains_at(frequencies), white.shape[1])


def _pink_gains(frequencies: Tensor) -> Tensor:
    # Flat at the very bottom, or rumble that no mel band hears would hold most of the power.
    return frequencies.clamp(min=0.005).rsqrt()


def _pink(batch: Batch) -> Tensor:
    return _shaped(_white(batch), _pink_gains)


def _band(batch: Batch) -> Tensor:
    white = _white(batch)
    low = uniform(white, 0, 0.5)
    width = uniform(white, 0.05, 0.5)
    return _shaped(white, lambda frequencies: (frequencies >= low) & (frequencies < low + width))


def _clutter(batch: Batch) -> Tensor:
    """Made-up weather and insects: broad noise below a random limit, and a narrow band, each coming and going."""
    white = _white(batch)

    def broad_and_narrow(frequencies: Tensor) -> Tensor:  # [2, K, frequencies]
        broad = _pink_gains(frequencies) * (frequencies < uniform(white, 0.15, 0.9))
        inside = (frequencies - uniform(white, 0.1, 0.7)).abs() < uniform(white, 0.002, 0.02)
        return torch.stack([broad, inside * uniform(white, -4, 8).clamp(min=0)])

    broad, narrow = _shaped(white, broad_and_narrow)
    return (broad * _swell(batch)).addcmul_(narrow, _swell(batch))


def _swell(batch: Batch) -> Tensor:
    """Gains that are mostly 1 and leap now and then: drops at the fastest, gusts at the slowest."""
    white = _white(batch, _SWELL_SLOWDOWN)
    pace = _SWELL_SLOWDOWN * 10 ** uniform(white, -4, -2)
    slow = _shaped(white, lambda frequencies: (-frequencies / pace).clamp(min=-30).exp())
    gains = (uniform(slow, 0, 1.5) * (slow / slow.std(dim=1, keepdim=True) - 1).clamp(min=0)).exp()
    return functional.interpolate(gains[None], batch.inputs.shape[1], mode="linear")[0]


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
