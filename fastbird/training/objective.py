"""The network and its loss terms, as the one module that is compiled."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastbird.batch import Batch
from fastbird.training.losses import LossTerm


class Objective(nn.Module):
    def __init__(self, network: nn.Module, terms: Sequence[tuple[float, LossTerm]]) -> None:
        """`terms` come with their weights."""
        super().__init__()
        self.network, self.terms = network, list(terms)

    def forward(self, batch: Batch) -> Tensor:
        output = self.network(batch.inputs)
        with torch.autocast(batch.inputs.device.type, enabled=False):
            return sum(weight * term(output, batch) for weight, term in self.terms)  # type: ignore[return-value]
