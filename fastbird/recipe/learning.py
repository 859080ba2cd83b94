"""A recipe's `loss` list and its `update` rule."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fastbird.recipe.spec import Probability, Rate, Spec


class TermSpec(Spec):
    weight: PositiveFloat = 1.0  # its factor in the sum of terms


class BceSpec(TermSpec):
    kind: Literal["bce"] = "bce"
    smoothing: Rate = 0.0  # label smoothing


class FocalSpec(TermSpec):
    kind: Literal["focal"] = "focal"
    gamma: Annotated[float, Field(ge=1)] = 2.0  # BCE is scaled by the error in probability to this power


class CrossEntropySpec(TermSpec):
    kind: Literal["cross-entropy"] = "cross-entropy"


class DistillationSpec(TermSpec):
    kind: Literal["kl-student-teacher", "kl-teacher-student"]
    temperature: PositiveFloat = 1.0  # divides both sides' logits


class TaxonSpec(TermSpec):
    kind: Literal["family", "order"]


class DomainContrastSpec(TermSpec):
    kind: Literal["domain-contrast"] = "domain-contrast"
    positives: Literal["other-domain", "same-domain"] = "other-domain"  # the rows that a row is drawn towards
    temperature: PositiveFloat = 0.1  # divides the dot products


class CosineSpec(TermSpec):
    kind: Literal["cosine"] = "cosine"


LossSpec = Annotated[
    BceSpec | FocalSpec | CrossEntropySpec | DistillationSpec | TaxonSpec | DomainContrastSpec | CosineSpec,
    Field(discriminator="kind"),
]


class PerturbationSpec(Spec):
    """Adversarial weight perturbation."""

    size: PositiveFloat = 0.2  # how far each tensor moves along its gradient
    start: Probability = 0.15  # the share of the run that passes before it begins


class AdamwSpec(Spec):
    kind: Literal["adamw"] = "adamw"
    lr: PositiveFloat = 1e-3  # the highest learning rate
    weight_decay: NonNegativeFloat = 1e-2  # not applied to normalisation layers
    ema: Rate = 0.999  # the decay of the average that is validated and saved
    warmup: Rate = 0.0  # the share of the run over which the rate rises
    schedule: Literal["constant", "linear", "cosine"] = "constant"  # how the rate falls after that
    perturbation: PerturbationSpec | None = None


class LbfgsSpec(Spec):
    """For a probe: every embedded row is kept, and the head is fitted on them all after each epoch."""

    kind: Literal["lbfgs"] = "lbfgs"
    l2: PositiveFloat = 0.5  # the penalty on squared weights
    iterations: PositiveInt = 40  # of each fit, at most


UpdateSpec = Annotated[AdamwSpec | LbfgsSpec, Field(discriminator="kind")]
