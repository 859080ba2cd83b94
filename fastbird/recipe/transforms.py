"""The entries of a recipe's `waveform` and `spectrogram` lists."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fastbird.recipe.spec import Probability, Rate, Spec


class TransformSpec(Spec):
    p: Probability = 1.0  # one toss a batch


class RowwiseSpec(TransformSpec):
    rows: Probability = 0.5  # each row's chance of being changed


class ConcatmixSpec(TransformSpec):
    kind: Literal["concatmix"] = "concatmix"


class SumixSpec(TransformSpec):
    kind: Literal["sumix"] = "sumix"
    min_gain: PositiveFloat = 0.3
    max_gain: PositiveFloat = 1.0


class TrimixSpec(TransformSpec):
    kind: Literal["trimix"] = "trimix"
    each: Probability = 0.5  # the chance of each of two partners
    min_gain: PositiveFloat = 0.8
    max_gain: PositiveFloat = 1.2


class MixupSpec(TransformSpec):
    kind: Literal["mixup"] = "mixup"
    alpha: PositiveFloat = 1.5


class CutmixSpec(TransformSpec):
    kind: Literal["cutmix"] = "cutmix"
    alpha: PositiveFloat = 1.5


class SoundscapeMixSpec(RowwiseSpec):
    kind: Literal["soundscape-mix"] = "soundscape-mix"
    rows: Probability = 1.0
    power: Annotated[float, Field(ge=1)] = 1.6  # sharpens the pseudo-labels


class NoiseSpec(RowwiseSpec):
    kind: Literal["gaussian-noise", "pink-noise", "band-noise", "clutter", "background-noise"]
    min_snr_db: float = 3.0
    max_snr_db: float = 20.0
    alone: Rate = 0.0  # of the changed rows, those that become the noise alone and lose their labels


class ShiftSpec(RowwiseSpec):
    kind: Literal["shift"] = "shift"
    share: Probability = 0.5  # of the length, at most, either way


class ClipSpec(RowwiseSpec):
    kind: Literal["clip"] = "clip"
    min_level: Annotated[float, Field(gt=0, le=1)] = 0.3  # of the row's peak
    max_level: Annotated[float, Field(gt=0, le=1)] = 1.0


class StripesSpec(RowwiseSpec):
    stripes: PositiveInt = 2  # on each axis that is masked
    share: Probability = 0.15  # of the axis, at most, for each stripe


class TimeMaskSpec(StripesSpec):
    kind: Literal["time-mask"] = "time-mask"


class MixtureMaskSpec(StripesSpec):
    kind: Literal["mixture-mask"] = "mixture-mask"


class FrameMaskSpec(RowwiseSpec):
    kind: Literal["frame-mask"] = "frame-mask"
    rows: Probability = 1.0
    share: Rate = 0.5  # of the frames


class TimeStretchSpec(RowwiseSpec):
    kind: Literal["time-stretch"] = "time-stretch"
    min_rate: PositiveFloat = 0.8
    max_rate: PositiveFloat = 1.25


WaveformSpec = Annotated[
    ConcatmixSpec
    | SumixSpec
    | TrimixSpec
    | MixupSpec
    | SoundscapeMixSpec
    | NoiseSpec
    | ShiftSpec
    | ClipSpec
    | TimeMaskSpec,
    Field(discriminator="kind"),
]
SpectrogramSpec = Annotated[
    MixupSpec | CutmixSpec | MixtureMaskSpec | TimeMaskSpec | FrameMaskSpec | TimeStretchSpec,
    Field(discriminator="kind"),
]
