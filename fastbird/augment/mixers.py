"""The mixers. Each moves inputs, targets and weights together."""

import torch
from torch import Tensor

from fastbird.augment.chance import beta, chosen, stripes, uniform
from fastbird.augment.mixing import mixed, partners, with_labels_of
from fastbird.batch import Batch
from fastbird.errors import FastbirdError
from fastbird.recipe.transforms import (
    ConcatmixSpec,
    CutmixSpec,
    MixtureMaskSpec,
    MixupSpec,
    SoundscapeMixSpec,
    SumixSpec,
    TrimixSpec,
)

_QUIETEST = 1e-12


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
    box = _stripe(batch.inputs.shape[1], side)[:, None] & _stripe(batch.inputs.shape[2], side)  # [mels, frames]
    area = box.float().mean()
    return mixed(batch, torch.where(box, batch.inputs[partner], batch.inputs), partner, 1 - area, area)


def _stripe(size: int, share: Tensor) -> Tensor:
    """[size] bool: `share` of the axis around a random centre, cut off at the edges."""
    positions = (torch.arange(size, device=share.device) + 0.5) / size
    return (positions - torch.rand_like(share)).abs() < share / 2


def trimix(batch: Batch, spec: TrimixSpec) -> Batch:
    """Each row is summed with up to two others, and has all their labels."""
    first, rows = partners(batch, shifted=True), torch.arange(len(batch.inputs), device=batch.inputs.device)
    own = torch.where(batch.mixable[:, None], uniform(batch.inputs, spec.min_gain, spec.max_gain), 1)
    result = batch._replace(inputs=own * batch.inputs)
    for partner in (first, first[first]):
        joins = chosen(own, spec.each)[:, 0] & (partner != rows)
        result.inputs.addcmul_(batch.inputs[partner], uniform(own, spec.min_gain, spec.max_gain) * joins[:, None])
        result = with_labels_of(result, joins, 1.0, batch.targets[partner], batch.weights[partner])
    return result


def soundscape_mix(batch: Batch, spec: SoundscapeMixSpec) -> Batch:
    """Each row is mixed evenly, at equal power, with a soundscape and its sharpened pseudo-labels."""
    if batch.soundscapes is None:
        raise FastbirdError("soundscape-mix needs batches from a recipe that lists it, with a set as `unlabelled`.")
    other, joins = batch.soundscapes, chosen(batch.inputs, spec.rows) & batch.mixable[:, None]
    heard = other.inputs.repeat(1, batch.inputs.shape[1] // other.inputs.shape[1])
    inputs = torch.addcmul(batch.inputs, heard, joins * level_ratio(batch.inputs, heard))
    return with_labels_of(batch._replace(inputs=inputs), joins[:, 0], 1.0, other.targets**spec.power, other.weights)


def level_ratio(signal: Tensor, other: Tensor) -> Tensor:
    """[B, 1]: the gain that makes each row of `other` as loud as `signal`. Over silence it stays as it is."""
    wanted, found = (torch.linalg.vector_norm(rows, dim=1, keepdim=True) for rows in (signal, other))
    return torch.where(wanted > 0, wanted / found.clamp(min=_QUIETEST), 1)


def mixture_mask(batch: Batch, spec: MixtureMaskSpec) -> Batch:
    """Inside random stripes of time and frequency, the mean of the row and a partner. Targets stay."""
    inputs = batch.inputs
    bands, frames = (stripes(inputs, size, spec.stripes, spec.share) for size in inputs.shape[1:])
    inside = (bands[:, :, None] | frames[:, None]) & chosen(inputs, spec.rows)
    return batch._replace(inputs=torch.where(inside, (inputs + inputs[partners(batch)]) / 2, inputs))
