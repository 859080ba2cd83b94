"""The mixers. Each moves inputs, targets and weights together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastbird.augment.mixing import beta, mixed, partners
from fastbird.batch import Batch, Transform
from fastbird.recipe.schema import ConcatmixSpec, CutmixSpec, MixupSpec, SumixSpec, TransformSpec


def concatmix(batch: Batch, spec: ConcatmixSpec) -> Batch:
    """Each row is followed in time by its partner, so the length doubles."""
    partner = partners(batch, shifted=True)
    return mixed(batch, torch.cat([batch.inputs, batch.inputs[partner]], dim=-1), partner, 1.0, 1.0)


def sumix(batch: Batch, spec: SumixSpec) -> Batch:
    """Waveforms add with random gains. A side's targets fade only below a gain of 0.5."""
    partner, mixable = partners(batch), batch.mixable[:, None]
    gains = batch.inputs.new_empty(2, len(partner), 1).uniform_(spec.min_gain, spec.max_gain)
    own, other = torch.where(mixable, gains[0], 1), torch.where(mixable, gains[1], 0)  # [B, 1]
    inputs = batch.inputs[partner].mul_(other).addcmul_(batch.inputs, own)
    return mixed(batch, inputs, partner, (2 * own).clamp(max=1), (2 * other).clamp(max=1))


def mixup(batch: Batch, spec: MixupSpec) -> Batch:
    partner = partners(batch)
    own = beta(spec.alpha, (len(partner), 1), partner.device)
    inputs = batch.inputs[partner].lerp_(batch.inputs, own.view(-1, *[1] * (batch.inputs.ndim - 1)))
    return mixed(batch, inputs, partner, own, 1 - own)


def cutmix(batch: Batch, spec: CutmixSpec) -> Batch:
    """One box a batch comes from the partners. Targets mix by the part of it that lies inside."""
    partner = partners(batch)
    side = beta(spec.alpha, (), partner.device).sqrt()
    box = _stripe(batch.inputs.shape[1], side)[:, None] & _stripe(
        batch.inputs.shape[2], side
    )  # [mels, frames]
    area = box.float().mean()
    return mixed(batch, torch.where(box, batch.inputs[partner], batch.inputs), partner, 1 - area, area)


def _stripe(size: int, share: Tensor) -> Tensor:
    """[size] bool: `share` of the axis around a random centre, cut off at the edges."""
    positions = (torch.arange(size, device=share.device) + 0.5) / size
    return (positions - torch.rand_like(share)).abs() < share / 2


_MIXERS: dict[type[TransformSpec], Callable[[Batch, Any], Batch]] = {
    ConcatmixSpec: concatmix,
    SumixSpec: sumix,
    MixupSpec: mixup,
    CutmixSpec: cutmix,
}


def build_transform(spec: TransformSpec) -> Transform:
    return partial(_MIXERS[type(spec)], spec=spec)  # type: ignore[call-arg]
