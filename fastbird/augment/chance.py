"""Random draws on the device."""

import torch
from torch import Tensor


def uniform(like: Tensor, low: float, high: float) -> Tensor:
    """One value for each row of `like`, shaped to multiply it."""
    return like.new_empty(len(like), *[1] * (like.ndim - 1)).uniform_(low, high)


def chosen(like: Tensor, chance: float) -> Tensor:
    return uniform(like, 0, 1) < chance


def stripes(like: Tensor, size: int, count: int, widest: float) -> Tensor:
    """[B, size] bool: for each row, `count` stripes that lie inside the axis and each cover up to `widest` of it."""
    widths, places = torch.rand(2, count, len(like), 1, device=like.device)
    widths = (widths * widest * size).int()
    starts = (places * (size - widths + 1)).int()
    positions = torch.arange(size, device=like.device, dtype=torch.int32)
    marked = torch.zeros(len(like), size, dtype=torch.bool, device=like.device)
    for start, width in zip(starts, widths, strict=True):
        marked |= (positions >= start) & (positions < start + width)
    return marked


def beta(alpha: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    concentration = torch.full(shape, alpha, device=device)
    # Validating the arguments would read them back to the host.
    return torch.distributions.Beta(concentration, concentration, validate_args=False).sample()
