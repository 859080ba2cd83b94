"""The loss terms. Each takes the network's output and the batch, and gives a scalar in fp32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbird.batch import Batch
from fastbird.errors import FastbirdError
from fastbird.labels.taxonomy import Taxon
from fastbird.network.heads import Output
from fastbird.recipe.learning import DomainContrastSpec, TaxonSpec

LossTerm = Callable[[Output, Batch], Tensor]

_EXCLUDED = -1e30  # a logit with no mass; minus infinity would make NaN of a row that has only these


def bce(output: Output, batch: Batch, smoothing: float = 0.0) -> Tensor:
    targets = batch.targets * (1 - smoothing) + smoothing / 2
    return functional.binary_cross_entropy_with_logits(output.logits, targets, batch.weights)


def focal(output: Output, batch: Batch, gamma: float) -> Tensor:
    """BCE that weighs easy cells less. The error is the distance from the target, so mixed targets work too."""
    errors = (output.logits.sigmoid() - batch.targets).abs()
    cells = functional.binary_cross_entropy_with_logits(output.logits, batch.targets, batch.weights, reduction="none")
    return (errors**gamma * cells).mean()


def cross_entropy(output: Output, batch: Batch) -> Tensor:
    """Softmax cross-entropy over the checked classes and a no-bird logit fixed at 0, which takes the rest."""
    checked = batch.weights > 0
    shares = batch.targets * checked
    shares = shares / shares.sum(dim=1, keepdim=True).clamp(min=1)
    log_mass = functional.pad(output.logits.masked_fill(~checked, _EXCLUDED), (0, 1)).log_softmax(dim=1)
    no_bird = (1 - shares.sum(dim=1)) * batch.weights.sum(dim=1) / checked.sum(dim=1).clamp(min=1)
    return -((shares * batch.weights * log_mass[:, :-1]).sum(dim=1) + no_bird * log_mass[:, -1]).mean()


def kl_student_teacher(output: Output, batch: Batch, temperature: float = 1.0) -> Tensor:
    assert batch.teacher is not None
    return _bernoulli_kl(output.logits, batch.teacher, temperature)


def kl_teacher_student(output: Output, batch: Batch, temperature: float = 1.0) -> Tensor:
    assert batch.teacher is not None
    return _bernoulli_kl(batch.teacher, output.logits, temperature)


def _bernoulli_kl(p: Tensor, q: Tensor, temperature: float) -> Tensor:
    """The mean of KL(p || q), from logits. It is scaled so that its gradients keep their size at any temperature."""
    p = p / temperature
    q = q / temperature
    return temperature**2 * (p.sigmoid() * (p - q) + functional.softplus(q) - functional.softplus(p)).mean()


def domain_contrast(output: Output, batch: Batch, spec: DomainContrastSpec) -> Tensor:
    """A contrastive loss between the labelled and the unlabelled domain, over each row's dot products with the rest."""
    adversarial = spec.positives == "other-domain"
    features = output.embedding.float() if adversarial else functional.normalize(output.embedding.float())
    others = ~torch.eye(len(features), dtype=torch.bool, device=features.device)
    positives = others & ((batch.domain[:, None] == batch.domain) != adversarial)  # [B, B]
    logits = (features @ features.T / spec.temperature).masked_fill(~others, _EXCLUDED)
    if adversarial:  # the mass on the other domain, as a difference so that it cannot underflow
        attained = logits.masked_fill(~positives, _EXCLUDED).logsumexp(dim=1)
    else:  # SupCon: the mean over the row's own domain
        attained = (logits * positives).sum(dim=1) / positives.sum(dim=1).clamp(min=1)
    return torch.where(positives.any(dim=1), logits.logsumexp(dim=1) - attained, 0).mean()


class TaxonTerm(nn.Module):
    """A further head, on families or orders. A group's target is the sum of its classes', capped at 1."""

    members: Tensor  # [C, groups]

    def __init__(self, width: int, groups: Sequence[str | None]) -> None:
        """`groups` gives each class's, where it is known."""
        super().__init__()
        names = sorted({name for name in groups if name})
        self.linear = nn.Linear(width, len(names))
        members = torch.tensor([[float(group == name) for name in names] for group in groups])
        self.register_buffer("members", members, persistent=False)

    def forward(self, output: Output, batch: Batch) -> Tensor:
        targets = batch.targets @ self.members
        weights = batch.weights @ self.members / self.members.sum(dim=0)
        logits = self.linear(output.embedding.float())
        return functional.binary_cross_entropy_with_logits(logits, targets.clamp(max=1), weights)


class CosineTerm(nn.Module):
    """Draws a projection of the embedding towards an outside teacher's, on the rows that were not mixed."""

    def __init__(self, width: int, teachers_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, teachers_width)

    def forward(self, output: Output, batch: Batch) -> Tensor:
        assert batch.embedding is not None
        counts = ~batch.mixable & (batch.embedding != 0).any(dim=1)
        distance = 1 - functional.cosine_similarity(self.linear(output.embedding.float()), batch.embedding)
        return (distance * counts).sum() / counts.sum().clamp(min=1)


class LossInputs(NamedTuple):
    """What a term may need to know when it is built."""

    embedding_width: int
    taxa: Sequence[Taxon]  # by class
    teachers_embedding_width: int | None


def _taxon_term(spec: TaxonSpec, given: LossInputs) -> LossTerm:
    groups = [getattr(taxon, spec.kind) for taxon in given.taxa]
    if not any(groups):
        raise FastbirdError(f"This recipe needs each class's {spec.kind}. Shard with --taxonomy and eBird's taxonomy.")
    return TaxonTerm(given.embedding_width, groups)


# Each makes a term from its spec and the `LossInputs`. A term that is an `nn.Module` learns with the network.
LOSSES: dict[str, Callable[[Any, Any], LossTerm]] = {
    "bce": lambda spec, _: partial(bce, smoothing=spec.smoothing),
    "focal": lambda spec, _: partial(focal, gamma=spec.gamma),
    "cross-entropy": lambda *_: cross_entropy,
    "kl-student-teacher": lambda spec, _: partial(kl_student_teacher, temperature=spec.temperature),
    "kl-teacher-student": lambda spec, _: partial(kl_teacher_student, temperature=spec.temperature),
    "family": _taxon_term,
    "order": _taxon_term,
    "domain-contrast": lambda spec, _: partial(domain_contrast, spec=spec),
    "cosine": lambda _, given: CosineTerm(given.embedding_width, given.teachers_embedding_width),
}
