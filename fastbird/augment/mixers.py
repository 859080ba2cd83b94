"""The mixers, which move inputs, targets and weights together, and the one way that they choose partners."""

import torch
from torch import Tensor

from fastbird.augment.chance import beta, chosen, stripes, uniform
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
    partner = partners(batch)
    mixable = batch.mixable[:, None]
    gains = batch.inputs.new_empty(2, len(partner), 1).uniform_(spec.min_gain, spec.max_gain)
    own = torch.where(mixable, gains[0], 1)
    other = torch.where(mixable, gains[1], 0)  # [B, 1]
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
    first = partners(batch, shifted=True)
    rows = torch.arange(len(batch.inputs), device=batch.inputs.device)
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
    other = batch.soundscapes
    joins = chosen(batch.inputs, spec.rows) & batch.mixable[:, None]
    background = other.inputs.repeat(1, batch.inputs.shape[1] // other.inputs.shape[1])
    inputs = torch.addcmul(batch.inputs, background, joins * level_ratio(batch.inputs, background))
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


def partners(batch: Batch, shifted: bool = False) -> Tensor:
    """[B] a random permutation within each domain. A row that is not mixable is its own partner.

    If `shifted`, a row's partner lies a number of places before it that is drawn once, and is never 0.
    """
    rows = torch.arange(len(batch.domain), device=batch.domain.device)
    group = torch.where(batch.mixable, batch.domain, -1 - rows)
    # A randperm for each group would read the groups' sizes back to the host, so rank within [B, B] masks.
    same_group = group[:, None] == group
    rank_in_group = same_group.tril(-1).sum(1)  # [B]
    if shifted:
        group_size = same_group.sum(1)
        shift = 1 + (torch.rand((), device=rows.device) * (group_size - 1)).long()
        partner_rank = (rank_in_group - shift) % group_size
    else:
        lots = torch.rand(len(rows), dtype=torch.float64, device=rows.device)
        partner_rank = (same_group & (lots < lots[:, None])).sum(1)
    is_partner = same_group & (rank_in_group == partner_rank[:, None])  # [B, B], one True in each row
    return is_partner.byte().argmax(1)


def mixed(batch: Batch, inputs: Tensor, partner: Tensor, own: Tensor | float, other: Tensor | float) -> Batch:
    """The batch with new `inputs`, whose rows hold the shares `own` and `other` of two rows' targets."""
    theirs = other * batch.targets[partner]
    return with_labels_of(batch._replace(inputs=inputs), batch.mixable, own, theirs, batch.weights[partner])


def with_labels_of(batch: Batch, rows: Tensor, own: Tensor | float, theirs: Tensor, their_weights: Tensor) -> Batch:
    """In the chosen `rows`, targets become the share `own` of themselves plus `theirs`, capped at 1.

    A class's weight is the target-weighted mean over the sources that have it. Where neither has it, it is
    the plain mean. So an unchecked source lowers it and does not zero it, for a row may have 16 sources.
    """
    ours = own * batch.targets
    our_weights = batch.weights  # [B, C]
    total = ours + theirs
    present = (ours * our_weights + theirs * their_weights) / total
    absent = (our_weights + their_weights) / 2
    return batch._replace(
        targets=torch.where(rows[:, None], total.clamp(max=1), batch.targets),
        weights=torch.where(rows[:, None], torch.where(total > 0, present, absent), our_weights),
    )
