# mypy: ignore-errors
"""From the complex STFT to mel bands in one pass, with the window and the filter bank of torchaudio's transform."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from fastbird.network.fused.launching import INTERPRETED, launch

_BANDS = 16  # of a program; their filters cover only a few bins
_BINS = 16
_FRAMES = 1024 if INTERPRETED else 64


@triton.jit(do_not_specialize=["rows", "frames", "bins", "bands"])
def _mel_kernel(
    spectrum,  # [rows, bins, 2], a row for each frame of each waveform
    filters,  # [bins, bands]
    extents,  # [groups of bands, 2]: the first bin that they hear, and the one after the last
    out,  # [B, bands, frames], written
    rows, frames, bins, bands,
    FRAMES: tl.constexpr, BINS: tl.constexpr, BANDS: tl.constexpr,
):  # fmt: skip
    groups = tl.cdiv(bands, BANDS)
    group = tl.program_id(0) % groups
    band = group * BANDS + tl.arange(0, BANDS)[None, :]
    row = (tl.program_id(0) // groups * FRAMES + tl.arange(0, FRAMES)[:, None]).to(tl.int64)
    end = tl.load(extents + 2 * group + 1)
    total = tl.zeros((FRAMES, BANDS), tl.float32)
    for start in range(tl.load(extents + 2 * group), end, BINS):
        at = start + tl.arange(0, BINS)
        pairs = spectrum + 2 * (row * bins + at[None, :])
        exists = (row < rows) & (at < end)[None, :]
        parts = tl.load(pairs[:, :, None] + tl.arange(0, 2)[None, None, :], exists[:, :, None], 0.0)
        weights = tl.load(filters + at[:, None] * bands + band, (at < end)[:, None] & (band < bands), 0.0)
        total = tl.dot(tl.sum(parts * parts, 2), weights, total, input_precision="ieee")
    tl.store(out + (row // frames * bands + band) * frames + row % frames, total, (row < rows) & (band < bands))


class FusedMel(nn.Module):
    def __init__(self, plain: nn.Module) -> None:
        """`plain` is torchaudio's `MelSpectrogram`, on the device."""
        super().__init__()
        self.stft = plain.spectrogram
        self.filters = plain.mel_scale.fb.contiguous()
        heard = [group.any(dim=1).nonzero()[:, 0].tolist() for group in self.filters.split(_BANDS, dim=1)]
        extents = [(bins[0], bins[-1] + 1) if bins else (0, 0) for bins in heard]
        self.extents = torch.tensor(extents, dtype=torch.int32, device=self.filters.device)

    def forward(self, waveforms: Tensor) -> Tensor:  # [B, samples] to power [B, bands, frames]
        stft = self.stft
        spectrum = torch.stft(waveforms, stft.n_fft, stft.hop_length, window=stft.window, return_complex=True)
        spectrum = torch.view_as_real(spectrum.mT.contiguous())  # as the FFT wrote it, so this copies nothing
        B, frames, bins, _ = spectrum.shape
        bands = self.filters.shape[1]
        out = spectrum.new_empty(B, bands, frames)
        grid = (len(self.extents) * triton.cdiv(B * frames, _FRAMES),)
        tensors = spectrum, self.filters, self.extents, out
        launch(_mel_kernel, grid, *tensors, B * frames, frames, bins, bands, _FRAMES, _BINS, _BANDS)
        return out
