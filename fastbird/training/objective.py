"""The network and its loss terms, as the one module that is compiled."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional

from fastbird.batch import Batch
from fastbird.network.classifier import Output
from fastbird.recipe.schema import LossSpec

LossTerm = Callable[[Output, Batch], Tensor]


def bce(output: Output, batch: Batch) -> Tensor:
    return functional.binary_cross_entropy_with_logits(output.logits, batch.targets, batch.weights)


_TERMS: dict[str, LossTerm] = {"bce": bce}


class Objective(nn.Module):
    def __init__(self, network: nn.Module, losses: Sequence[LossSpec]) -> None:
        super().__init__()
        self.network = network
        self.terms = [(spec.weight, _TERMS[spec.kind]) for spec in losses]

    def forward(self, batch: Batch) -> Tensor:
        output = self.network(batch.inputs)
        return sum(weight * term(output, batch) for weight, term in self.terms)  # type: ignore[return-value]
