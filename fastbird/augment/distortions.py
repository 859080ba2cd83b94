"""Transforms that change each row by itself, and leave its labels."""

import torch
from torch import Tensor

from fastbird.augment.chance import chosen, stripes, uniform
from fastbird.batch import Batch
from fastbird.recipe.transforms import ClipSpec, FrameMaskSpec, ShiftSpec, TimeMaskSpec, TimeStretchSpec


def shift(batch: Batch, spec: ShiftSpec) -> Batch:
    """What leaves at one end comes back at the other."""
    inputs = batch.inputs
    length = batch.inputs.shape[1]
    offsets = (uniform(inputs, -spec.share, spec.share) * length * chosen(inputs, spec.rows)).long()[:, 0] % length
    rotations = torch.cat([inputs, inputs], dim=1).unfold(1, length, 1)  # a view, [B, length + 1, length]
    return batch._replace(inputs=rotations[torch.arange(len(inputs), device=inputs.device), offsets])


def clip(batch: Batch, spec: ClipSpec) -> Batch:
    inputs = batch.inputs
    peaks = torch.maximum(inputs.amax(dim=1, keepdim=True), -inputs.amin(dim=1, keepdim=True))
    limits = peaks * torch.where(chosen(inputs, spec.rows), uniform(inputs, spec.min_level, spec.max_level), 1)
    return batch._replace(inputs=inputs.clamp(-limits, limits))


def time_mask(batch: Batch, spec: TimeMaskSpec) -> Batch:
    """Stretches become silence in a waveform, or the mean level in a spectrogram."""
    return _masked(batch, stripes(batch.inputs, batch.inputs.shape[-1], spec.stripes, spec.share), spec.rows)


def frame_mask(batch: Batch, spec: FrameMaskSpec) -> Batch:
    return _masked(batch, torch.rand_like(batch.inputs[:, 0]) < spec.share, spec.rows)


def _masked(batch: Batch, times: Tensor, rows: float) -> Batch:
    times = times & chosen(batch.targets, rows)  # [B, times]
    return batch._replace(inputs=batch.inputs.masked_fill(times[:, None] if batch.inputs.ndim == 3 else times, 0))


def time_stretch(batch: Batch, spec: TimeStretchSpec) -> Batch:
    """Frames pass at another rate, about the middle. The length stays, and a fast row starts over."""
    inputs = batch.inputs
    frames = batch.inputs.shape[2]
    rates = torch.where(chosen(inputs, spec.rows), uniform(inputs, spec.min_rate, spec.max_rate), 1)
    middle = (frames - 1) / 2
    places = (torch.arange(frames, device=inputs.device) - middle) * rates + middle  # [B, 1, frames]
    before = places.floor()
    left, right = (inputs.gather(2, ((before.long() + step) % frames).expand_as(inputs)) for step in (0, 1))
    return batch._replace(inputs=left.lerp(right, places - before))
