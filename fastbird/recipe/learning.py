"""A recipe's `loss` list and its `update` rule."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from fastbird.recipe.spec import Probability, Rate, Spec


class TermSpec(Spec):
    weight: PositiveFloat = 1.0


class BceSpec(TermSpec):
    kind: Literal["bce"] = "bce"
    smoothing: Rate = 0.0


class CrossEntropySpec(TermSpec):
    kind: Literal["cross-entropy"] = "cross-entropy"


class DistillationSpec(TermSpec):
    kind: Literal["kl-student-teacher", "kl-teacher-student"]


class TaxonSpec(TermSpec):
    kind: Literal["family", "order"]


class DomainContrastSpec(TermSpec):
    kind: Literal["domain-contrast"] = "domain-contrast"
    positives: Literal["other-domain", "same-domain"] = "other-domain"
    temperature: PositiveFloat = 0.1


class CosineSpec(TermSpec):
    kind: Literal["cosine"] = "cosine"


LossSpec = Annotated[
    BceSpec | CrossEntropySpec | DistillationSpec | TaxonSpec | DomainContrastSpec | CosineSpec,
    Field(discriminator="kind"),
]


class PerturbationSpec(Spec):
    """Adversarial weight perturbation."""

    size: PositiveFloat = 0.2
    start: Probability = 0.15  # of the run


class AdamwSpec(Spec):
    kind: Literal["adamw"] = "adamw"
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-2
    ema: Rate = 0.999
    warmup: Rate = 0.0  # of the run
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    perturbation: PerturbationSpec | None = None
