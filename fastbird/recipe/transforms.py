"""The entries of a recipe's `waveform` and `spectrogram` lists."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fastbird.recipe.spec import Probability, Rate, Spec


class TransformSpec(Spec):
    p: Probability = 1.0  # the chance that it runs on a batch


class RowwiseSpec(TransformSpec):
    rows: Probability = 0.5  # each row's chance of being changed


class ConcatmixSpec(TransformSpec):
    kind: Literal["concatmix"] = "concatmix"


class SumixSpec(TransformSpec):
    kind: Literal["sumix"] = "sumix"
    min_gain: PositiveFloat = 0.3  # the lowest gain of a side
    max_gain: PositiveFloat = 1.0  # the highest


class TrimixSpec(TransformSpec):
    kind: Literal["trimix"] = "trimix"
    each: Probability = 0.5  # the chance of each of two partners
    min_gain: PositiveFloat = 0.8  # the lowest gain of a source
    max_gain: PositiveFloat = 1.2  # the highest


class MixupSpec(TransformSpec):
    kind: Literal["mixup"] = "mixup"
    alpha: PositiveFloat = 1.5  # of the beta distribution of shares


class CutmixSpec(TransformSpec):
    kind: Literal["cutmix"] = "cutmix"
    alpha: PositiveFloat = 1.5  # of the beta distribution of areas


class SoundscapeMixSpec(RowwiseSpec):
    kind: Literal["soundscape-mix"] = "soundscape-mix"
    rows: Probability = 1.0  # each row's chance of being changed
    power: Annotated[float, Field(ge=1)] = 1.6  # sharpens the pseudo-labels


class NoiseSpec(RowwiseSpec):
    kind: Literal["gaussian-noise", "pink-noise", "band-noise", "clutter", "background-noise"]
    min_snr_db: float = 3.0  # the lowest signal-to-noise ratio
    max_snr_db: float = 20.0  # the highest
    alone: Rate = 0.0  # of the changed rows, those that become the noise alone and lose their labels


class ShiftSpec(RowwiseSpec):
    kind: Literal["shift"] = "shift"
    share: Probability = 0.5  # the longest shift either way, as a share of the length


class ClipSpec(RowwiseSpec):
    kind: Literal["clip"] = "clip"
    min_level: Annotated[float, Field(gt=0, le=1)] = 0.3  # the lowest limit, as a share of the row's peak
    max_level: Annotated[float, Field(gt=0, le=1)] = 1.0  # the highest


class StripesSpec(RowwiseSpec):
    stripes: PositiveInt = 2  # how many, on each axis that is masked
    share: Probability = 0.15  # the widest stripe, as a share of its axis


class TimeMaskSpec(StripesSpec):
    kind: Literal["time-mask"] = "time-mask"


class MixtureMaskSpec(StripesSpec):
    kind: Literal["mixture-mask"] = "mixture-mask"


class FrameMaskSpec(RowwiseSpec):
    kind: Literal["frame-mask"] = "frame-mask"
    rows: Probability = 1.0  # each row's chance of being changed
    share: Rate = 0.5  # the share of frames that is blanked


class TimeStretchSpec(RowwiseSpec):
    kind: Literal["time-stretch"] = "time-stretch"
    min_rate: PositiveFloat = 0.8  # the slowest pace
    max_rate: PositiveFloat = 1.25  # the fastest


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
