"""Waveforms to normalised log-mel spectrograms. This is the only definition of them."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbird.errors import FastbirdError, first_line
from fastbird.recipe.schema import Recipe

try:
    from torchaudio.transforms import MelSpectrogram
except (ImportError, OSError, RuntimeError) as error:
    raise FastbirdError(
        f"torchaudio does not load beside torch {torch.__version__} ({first_line(error)}). It must be built for the "
        f"same CUDA ({torch.version.cuda or 'none'}): reinstall torchaudio from the index that torch came from."
    ) from error

_POWER_FLOOR = 1e-10
_MIN_DEVIATION_DB = 1e-3
_NOISE_DB = 3.0  # how far steady noise wavers
_USUAL_DBFS = -60.0
_USUAL_DEVIATION_DB = 20.0


def _above_floor(decibels: Tensor) -> Tensor:
    """What stands out in each band from the mean of its quieter frames. A background then names no recording."""
    quiet = (decibels <= decibels.mean(dim=2, keepdim=True)).to(decibels.dtype)
    floor = (decibels * quiet).sum(dim=2, keepdim=True) / quiet.sum(dim=2, keepdim=True).clamp(min=1)
    return (decibels - floor - _NOISE_DB).clamp(min=0)


class LogScale(nn.Module):
    """Mel power to dB, floored below each clip's maximum, then scaled: each clip by itself, or all alike."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        spec = recipe.frontend
        self.top_db = spec.top_db
        self.remove_floor = spec.remove_floor
        self.keep_loudness = spec.keep_loudness
        self.usual_db = 20 * math.log10(spec.n_fft / 4) + _USUAL_DBFS  # the first term is a full-scale tone's
        self.size = spec.size

    def forward(self, power: Tensor, windows: float = 1) -> Tensor:  # [B, mels, frames]
        decibels = 10 * power.clamp(min=_POWER_FLOOR).log10()
        peak = decibels.amax(dim=(1, 2), keepdim=True)
        decibels = (decibels - peak).clamp(min=-self.top_db)  # relative to the maximum, silence is 0
        scaled = (decibels + peak - self.usual_db) / _USUAL_DEVIATION_DB if self.keep_loudness else self._own(decibels)
        if self.size is None:
            return scaled
        size = self.size[0], max(1, round(self.size[1] * windows))
        return functional.interpolate(scaled[:, None], size, mode="bilinear")[:, 0]

    def _own(self, decibels: Tensor) -> Tensor:
        """Each clip to mean 0 and deviation 1."""
        if self.remove_floor:
            decibels = _above_floor(decibels)
        centred = decibels - decibels.mean(dim=(1, 2), keepdim=True)
        deviation = centred.square().mean(dim=(1, 2), keepdim=True).sqrt()
        return centred / deviation.clamp(min=_NOISE_DB if self.remove_floor else _MIN_DEVIATION_DB)


class Frontend(nn.Module):
    """Waveforms to a network's input. Call it outside autocast: mel power overflows in fp16."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        spec = recipe.frontend
        self.mel = MelSpectrogram(
            spec.sample_rate, spec.n_fft, hop_length=spec.hop, f_min=spec.f_min, f_max=spec.f_max, n_mels=spec.n_mels
        )
        self.scale = LogScale(recipe)
        self.window_samples = recipe.window_samples

    def forward(self, waveforms: Tensor) -> Tensor:  # [B, samples] to [B, mels, frames]
        # The STFT is many times the size of the mel. In parts it fits a CPU's cache, or a small GPU.
        parts = waveforms.split(128 if waveforms.is_cuda else 2)
        windows = waveforms.shape[1] / self.window_samples  # concatmix joins two
        return torch.cat([self.scale(self.mel(part), windows) for part in parts])
