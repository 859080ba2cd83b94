"""A recipe's `frontend` and `network`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from fastbird.recipe.spec import Rate, Spec

SQUEEZEFORMER = "squeezeformer"
CUSTOM = "custom"  # an encoder that is passed from Python
EMBEDDER = "embedder"  # a frozen model, from the user's file


class FrontendSpec(Spec):
    sample_rate: PositiveInt = 32000  # in Hz; it must be the shard set's
    n_fft: Annotated[int, Field(ge=16, multiple_of=2)] = 2048  # samples in a frame
    hop: PositiveInt = 512  # samples between frames
    n_mels: PositiveInt = 128  # mel bands
    f_min: NonNegativeFloat = 20.0  # the lowest frequency, in Hz
    f_max: PositiveFloat | None = None  # the highest frequency; by default half the sample rate
    top_db: PositiveFloat = 80.0  # how far below a clip's peak levels are cut off
    remove_floor: bool = False  # keep only what stands out from each band's steady noise
    keep_loudness: bool = False  # scale all clips alike, and not each to its own mean and deviation
    size: tuple[PositiveInt, PositiveInt] | None = None  # height and width that one window is resized to

    @model_validator(mode="after")
    def _within_band(self) -> Self:
        if not self.f_min < self.top_hz <= self.sample_rate / 2:
            raise ValueError("f_min must be below f_max, and f_max at most half the sample rate")
        return self

    @property
    def top_hz(self) -> float:
        return self.f_max or self.sample_rate / 2

    def lowest_rate(self, usual_source_rate: float | None = None) -> int:
        """The sample rate that holds half of the band that was heard in training, given its recordings' own rate.

        Where that is not known, only a rate above 48 kHz is taken to have been chosen for what it holds.
        """
        source_rate = usual_source_rate or (self.sample_rate if self.sample_rate > 48_000 else 0)
        return max(int(min(self.top_hz, source_rate / 2)), int(2 * self.f_min) + 1)

    @property
    def height(self) -> int:
        return self.size[0] if self.size else self.n_mels


class LinearHeadSpec(Spec):
    kind: Literal["linear"] = "linear"
    dropout: Rate = 0.3  # before the last layer


class AttentionHeadSpec(Spec):
    kind: Literal["attention"] = "attention"
    heads: PositiveInt = 24  # attention heads
    head_size: PositiveInt = 32  # the width of each
    attention_dropout: Rate = 0.3  # on the attention weights
    dropout: Rate = 0.3  # before the last layer


class BottleneckHeadSpec(Spec):
    kind: Literal["bottleneck"] = "bottleneck"
    width: PositiveInt = 512  # of the embedding
    dropout: Rate = 0.0  # before the last layer


class SoundEventHeadSpec(Spec):
    kind: Literal["sound-event"] = "sound-event"
    dropout: Rate = 0.3  # before the last layer


class BandsHeadSpec(Spec):
    kind: Literal["bands"] = "bands"
    bands: Annotated[int, Field(ge=1, le=16)] = 3  # frequency bands that are kept apart
    dropout: Rate = 0.3  # before the last layer


class ProbeHeadSpec(Spec):
    kind: Literal["probe"] = "probe"


HeadSpec = Annotated[
    LinearHeadSpec | AttentionHeadSpec | BottleneckHeadSpec | SoundEventHeadSpec | BandsHeadSpec | ProbeHeadSpec,
    Field(discriminator="kind"),
]


class SqueezeformerSpec(Spec):
    blocks: PositiveInt = 17  # in all
    reduce_after: PositiveInt = 7  # blocks before time is halved
    width: PositiveInt = 200  # of a frame
    head_size: Annotated[int, Field(gt=0, multiple_of=2)] = 32  # the width of an attention head
    heads: tuple[PositiveInt, PositiveInt] = (4, 8)  # attention heads, before time is halved and after
    kernels: tuple[PositiveInt, PositiveInt] = (15, 7)  # convolution lengths, before and after

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.reduce_after > self.blocks:
            raise ValueError("reduce_after must not exceed blocks")
        if not all(kernel % 2 for kernel in self.kernels):
            raise ValueError("kernels must be odd")
        return self


class NetworkSpec(Spec):
    arch: str = "rexnet150"  # rexnet150, efficientnet_b2, squeezeformer, embedder or any timm name
    pretrained: bool = True  # start from ImageNet weights
    from_teacher: bool = False  # start from the weights of a teacher with this network
    drop_path: Rate = 0.2  # stochastic depth, at the last block
    frozen: Rate = 0.0  # the share of the backbone's layers, from its input on, that does not learn
    head: HeadSpec = LinearHeadSpec()
    squeezeformer: SqueezeformerSpec | None = None  # its published sizes if absent
