"""Gradients in one buffer that never moves: graphs can hold its address, and ranks sum it in one call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastbird.training.world import World

_ALIGNMENT = 4  # floats in a 16-byte load


class Gradients:
    def __init__(self, network: nn.Module, world: World) -> None:
        self._world = world
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        sizes = [weight.numel() + -weight.numel() % _ALIGNMENT for weight in weights]
        self._flat = weights[0].new_zeros(sum(sizes))
        self._slots: dict[Tensor, Tensor] = {
            weight: part.as_strided(weight.shape, weight.stride())
            for weight, part in zip(weights, self._flat.split(sizes), strict=True)
        }
        # Some heads pass over a backbone's last layers. Those get no gradient, and so no weight decay.
        self.reached: dict[Tensor, Tensor] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """The sum of the backward passes inside replaces the gradients."""
        for weight in self._slots:
            weight.grad = None
        try:
            yield
            fresh = {weight: weight.grad for weight in self._slots if weight.grad is not None}
            self.reached |= {weight: self._slots[weight] for weight in fresh}
            self._flat.zero_()
            torch._foreach_copy_([self._slots[weight] for weight in fresh], list(fresh.values()))
        finally:
            for weight in self._slots:
                weight.grad = self.reached.get(weight)

    def average_over_ranks(self) -> None:
        if self._world.size > 1:
            self._world.total(self._flat).div_(self._world.size)
