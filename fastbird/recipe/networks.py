"""A recipe's `frontend` and `network`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fastbird.recipe.spec import Rate, Spec

SQUEEZEFORMER = "squeezeformer"
CUSTOM = "custom"  # an encoder that is passed from Python


class FrontendSpec(Spec):
    sample_rate: PositiveInt = 32000
    n_fft: Annotated[int, Field(ge=16, multiple_of=2)] = 2048
    hop: PositiveInt = 512
    n_mels: PositiveInt = 128
    f_min: NonNegativeFloat = 20.0
    f_max: PositiveFloat | None = None  # half the sample rate if absent
    top_db: PositiveFloat = 80.0
    remove_floor: bool = False  # keep only what stands out from each band's steady noise
    size: tuple[PositiveInt, PositiveInt] | None = None  # height and width that one window is resized to

    @model_validator(mode="after")
    def _within_band(self) -> Self:
        if not self.f_min < (self.f_max or self.sample_rate / 2) <= self.sample_rate / 2:
            raise ValueError("f_min must be below f_max, and f_max at most half the sample rate")
        return self

    @property
    def height(self) -> int:
        return self.size[0] if self.size else self.n_mels


class LinearHeadSpec(Spec):
    kind: Literal["linear"] = "linear"
    dropout: Rate = 0.3


class AttentionHeadSpec(Spec):
    kind: Literal["attention"] = "attention"
    heads: PositiveInt = 24
    head_size: PositiveInt = 32
    attention_dropout: Rate = 0.3
    dropout: Rate = 0.3


class BottleneckHeadSpec(Spec):
    kind: Literal["bottleneck"] = "bottleneck"
    width: PositiveInt = 512
    dropout: Rate = 0.0


class SoundEventHeadSpec(Spec):
    kind: Literal["sound-event"] = "sound-event"
    dropout: Rate = 0.3


class BandsHeadSpec(Spec):
    kind: Literal["bands"] = "bands"
    bands: Annotated[int, Field(ge=1, le=16)] = 3
    dropout: Rate = 0.3


HeadSpec = Annotated[
    LinearHeadSpec | AttentionHeadSpec | BottleneckHeadSpec | SoundEventHeadSpec | BandsHeadSpec,
    Field(discriminator="kind"),
]


class SqueezeformerSpec(Spec):
    blocks: PositiveInt = 17
    reduce_after: PositiveInt = 7  # blocks; then time is halved
    width: PositiveInt = 200
    head_size: Annotated[int, Field(gt=0, multiple_of=2)] = 32
    heads: tuple[PositiveInt, PositiveInt] = (4, 8)  # before time is halved, and after
    kernels: tuple[PositiveInt, PositiveInt] = (15, 7)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.reduce_after > self.blocks:
            raise ValueError("reduce_after must not exceed blocks")
        if not all(kernel % 2 for kernel in self.kernels):
            raise ValueError("kernels must be odd")
        return self


class NetworkSpec(Spec):
    arch: str = "rexnet150"
    pretrained: bool = True
    drop_path: Rate = 0.2
    frozen: Rate = 0.0  # the share of the backbone's layers, from its input on, that does not learn
    head: HeadSpec = LinearHeadSpec()
    squeezeformer: SqueezeformerSpec | None = None  # its published sizes if absent
