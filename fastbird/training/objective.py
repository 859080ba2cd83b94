"""The network and its loss terms, as the one module that is compiled."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional

from fastbird.batch import Batch
from fastbird.network.heads import Output
from fastbird.recipe.schema import LossSpec

LossTerm = Callable[[Output, Batch], Tensor]


def bce(output: Output, batch: Batch) -> Tensor:
    return functional.binary_cross_entropy_with_logits(output.logits, batch.targets, batch.weights)


def kl_student_teacher(output: Output, batch: Batch) -> Tensor:
    assert batch.teacher is not None
    return _bernoulli_kl(output.logits, batch.teacher)


def kl_teacher_student(output: Output, batch: Batch) -> Tensor:
    assert batch.teacher is not None
    return _bernoulli_kl(batch.teacher, output.logits)


def _bernoulli_kl(p: Tensor, q: Tensor) -> Tensor:
    """The mean of KL(p || q), from logits."""
    return (p.sigmoid() * (p - q) + functional.softplus(q) - functional.softplus(p)).mean()


_TERMS: dict[str, LossTerm] = {
    "bce": bce,
    "kl-student-teacher": kl_student_teacher,
    "kl-teacher-student": kl_teacher_student,
}


class Objective(nn.Module):
    def __init__(self, network: nn.Module, losses: Sequence[LossSpec]) -> None:
        super().__init__()
        self.network = network
        self.terms = [(spec.weight, _TERMS[spec.kind]) for spec in losses]

    def forward(self, batch: Batch) -> Tensor:
        output = self.network(batch.inputs)
        return sum(weight * term(output, batch) for weight, term in self.terms)  # type: ignore[return-value]
