"""The entries of a recipe's `postprocess` list, which is saved with the exported model."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fastbird.recipe.spec import Probability, Spec


class ShiftedCopiesSpec(Spec):
    """The mean over copies of each window, spread evenly over one STFT hop."""

    kind: Literal["shifted-copies"] = "shifted-copies"
    copies: Annotated[int, Field(ge=2, le=8)] = 2  # how many are scored


class BoostSpec(Spec):
    kind: Literal["boost"] = "boost"
    classes: tuple[str, ...] = ()  # the species to raise
    factor: PositiveFloat = 2.0  # multiplies their scores


class SpreadSpec(Spec):
    """A detection raises its species in the windows around it."""

    kind: Literal["spread"] = "spread"
    threshold: Probability = 0.5  # the score that counts as a detection
    windows: PositiveInt = 2  # how far it reaches on either side
    factor: PositiveFloat = 1.5  # multiplies the scores there


class NeighboursSpec(Spec):
    kind: Literal["neighbours"] = "neighbours"


class FileMaximumSpec(Spec):
    kind: Literal["file-maximum"] = "file-maximum"


class ThresholdSpec(Spec):
    """For submissions that want a yes or a no. Scores stay as they are."""

    kind: Literal["threshold"] = "threshold"
    value: Probability = 0.5  # the score that counts as a yes
    nocall: Probability = 0.0  # a window whose best score is lower holds no bird


PostprocessSpec = Annotated[
    ShiftedCopiesSpec | BoostSpec | SpreadSpec | NeighboursSpec | FileMaximumSpec | ThresholdSpec,
    Field(discriminator="kind"),
]
