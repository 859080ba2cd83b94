"""The recipe's slots. Each technique is a model tagged by `kind`; an unused one is absent from its list."""

from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Probability = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


class PlanSpec(Spec):
    seconds: Annotated[float, Field(ge=0.5, le=60)] = 5.0


class TargetsSpec(Spec):
    secondary: Probability = 1.0


class TransformSpec(Spec):
    p: Probability = 1.0  # one toss a batch


class ConcatmixSpec(TransformSpec):
    kind: Literal["concatmix"] = "concatmix"


class SumixSpec(TransformSpec):
    kind: Literal["sumix"] = "sumix"
    min_gain: PositiveFloat = 0.3
    max_gain: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_gain > self.max_gain:
            raise ValueError("min_gain must not exceed max_gain")
        return self


class MixupSpec(TransformSpec):
    kind: Literal["mixup"] = "mixup"
    alpha: PositiveFloat = 1.5


class CutmixSpec(TransformSpec):
    kind: Literal["cutmix"] = "cutmix"
    alpha: PositiveFloat = 1.5


class FrontendSpec(Spec):
    sample_rate: PositiveInt = 32000
    n_fft: Annotated[int, Field(ge=16, multiple_of=2)] = 2048
    hop: PositiveInt = 512
    n_mels: PositiveInt = 128
    f_min: NonNegativeFloat = 20.0
    f_max: PositiveFloat | None = None  # half the sample rate if absent
    top_db: PositiveFloat = 80.0

    @model_validator(mode="after")
    def _within_band(self) -> Self:
        if not self.f_min < (self.f_max or self.sample_rate / 2) <= self.sample_rate / 2:
            raise ValueError("f_min must be below f_max, and f_max at most half the sample rate")
        return self


class LinearHeadSpec(Spec):
    kind: Literal["linear"] = "linear"
    dropout: Rate = 0.3


class AttentionHeadSpec(Spec):
    kind: Literal["attention"] = "attention"
    heads: PositiveInt = 24
    head_size: PositiveInt = 32
    attention_dropout: Rate = 0.3
    dropout: Rate = 0.3


HeadSpec = Annotated[LinearHeadSpec | AttentionHeadSpec, Field(discriminator="kind")]


class NetworkSpec(Spec):
    arch: str = "rexnet150"
    pretrained: bool = True
    drop_path: Rate = 0.2
    head: HeadSpec = LinearHeadSpec()


class BceSpec(Spec):
    kind: Literal["bce"] = "bce"
    weight: PositiveFloat = 1.0


class DistillationSpec(Spec):
    kind: Literal["kl-student-teacher", "kl-teacher-student"]
    weight: PositiveFloat = 1.0


class AdamwSpec(Spec):
    kind: Literal["adamw"] = "adamw"
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-2
    ema: Rate = 0.999


WaveformSpec = Annotated[ConcatmixSpec | SumixSpec | MixupSpec, Field(discriminator="kind")]
SpectrogramSpec = Annotated[MixupSpec | CutmixSpec, Field(discriminator="kind")]
LossSpec = Annotated[BceSpec | DistillationSpec, Field(discriminator="kind")]


class Recipe(Spec):
    epochs: PositiveInt = 200
    batch_size: Annotated[int, Field(ge=2)] = 336
    plan: PlanSpec = PlanSpec()
    targets: TargetsSpec = TargetsSpec()
    waveform: tuple[WaveformSpec, ...] = ()
    frontend: FrontendSpec = FrontendSpec()
    spectrogram: tuple[SpectrogramSpec, ...] = ()
    network: NetworkSpec = NetworkSpec()
    loss: Annotated[tuple[LossSpec, ...], Field(min_length=1)] = (BceSpec(),)
    update: AdamwSpec = AdamwSpec()

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        for slot in ("waveform", "spectrogram", "loss"):
            kinds = [entry.kind for entry in getattr(self, slot)]
            if len(set(kinds)) < len(kinds):
                raise ValueError(f"{slot} lists the same kind twice")
        if max(self.frontend.n_fft, self.frontend.hop) > self.window_samples:
            raise ValueError("frontend.n_fft and frontend.hop must not be longer than a crop")
        return self

    @property
    def window_samples(self) -> int:
        return round(self.plan.seconds * self.frontend.sample_rate)

    @property
    def needs_teacher(self) -> bool:
        return any(isinstance(term, DistillationSpec) for term in self.loss)

    def to_toml(self) -> str:
        import tomli_w

        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))
