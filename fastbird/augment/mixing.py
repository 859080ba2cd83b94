"""What all mixers share: the choice of partners, and how weights follow targets."""

import torch
from torch import Tensor

from fastbird.batch import Batch


def partners(batch: Batch, shifted: bool = False) -> Tensor:
    """[B] a random permutation within each domain. A row that is not mixable is its own partner.

    If `shifted`, a row's partner lies a number of places before it that is drawn once, and is never 0.
    """
    rows = torch.arange(len(batch.domain), device=batch.domain.device)
    group = torch.where(batch.mixable, batch.domain, -1 - rows)
    together = group[:, None] == group  # [B, B]
    place, size = together.tril(-1).sum(1), together.sum(1)
    if shifted:
        shift = 1 + (torch.rand((), device=rows.device) * (size - 1)).long()
        wanted = (place - shift) % size
    else:
        lots = torch.rand(len(rows), dtype=torch.float64, device=rows.device)
        wanted = (together & (lots < lots[:, None])).sum(1)
    return (together & (place == wanted[:, None])).byte().argmax(1)


def mixed(batch: Batch, inputs: Tensor, partner: Tensor, own: Tensor | float, other: Tensor | float) -> Batch:
    """The batch with new `inputs`, whose rows hold the shares `own` and `other` of two rows' targets."""
    theirs = other * batch.targets[partner]
    return with_labels_of(batch._replace(inputs=inputs), batch.mixable, own, theirs, batch.weights[partner])


def with_labels_of(batch: Batch, rows: Tensor, own: Tensor | float, theirs: Tensor, their_weights: Tensor) -> Batch:
    """In the chosen `rows`, targets become the share `own` of themselves plus `theirs`, capped at 1.

    A class's weight is the target-weighted mean over the sources that have it. Where neither has it, it is
    the plain mean, or 0 if one of them left the class unchecked.
    """
    ours, our_weights = own * batch.targets, batch.weights  # [B, C]
    total = ours + theirs
    present = (ours * our_weights + theirs * their_weights) / total
    absent = torch.where((our_weights > 0) & (their_weights > 0), (our_weights + their_weights) / 2, 0)
    return batch._replace(
        targets=torch.where(rows[:, None], total.clamp(max=1), batch.targets),
        weights=torch.where(rows[:, None], torch.where(total > 0, present, absent), our_weights),
    )
