"""The recipe's slots. Each technique is a model tagged by `kind`; an unused one is absent from its list."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fastbird.errors import FastbirdError, some
from fastbird.recipe.learning import AdamwSpec, BceSpec, LossSpec, UpdateSpec
from fastbird.recipe.networks import EMBEDDER, FrontendSpec, NetworkSpec
from fastbird.recipe.postprocessing import BoostSpec, PostprocessSpec, ShiftedCopiesSpec
from fastbird.recipe.spec import Probability, Rate, Spec
from fastbird.recipe.transforms import SpectrogramSpec, WaveformSpec

ValidationCrops = Literal["openings", "recordings", "soundscapes"]
Metric = Literal["roc_auc", "cmap", "padded_cmap", "lrap", "row_f1"]
KeptEpoch = Literal["last", Metric]


class PlanSpec(Spec):
    seconds: Annotated[float, Field(ge=0.1, le=60)] = 5.0  # the length of a crop, and of the model's window
    unlabelled: Rate = 0.0  # the share of a batch that comes from --unlabelled
    balance: Probability = 1.0  # classes are drawn by their share to this power; 0 draws them equally
    least_crops: NonNegativeInt = 0  # of each class in an epoch


class TargetsSpec(Spec):
    classes: Literal["species", "any-call"] = "species"  # any-call makes one class of all birds
    secondary: Probability = 1.0  # the target of a secondary label
    secondary_weight: NonNegativeFloat = 1.0  # the weight of a secondary label in the loss
    secondary_threshold: Probability | None = None  # the frame score that keeps a secondary label in a crop
    scored: tuple[str, ...] = ()  # the classes that count; validation looks at these alone
    scored_weight: PositiveFloat = 1.0  # the weight of the scored classes
    extra_weight: PositiveFloat = 1.0  # the weight of rows from --extra
    call_weights: bool = False  # weigh each labelled crop by its call probability
    mixable: Literal["all", "single-species"] = "all"  # the rows that mixers may touch
    unmixed: Rate = 0.0  # the share of rows that no mixer touches
    soft: Probability = 0.0  # the share of a target that comes from an outside teacher's scores


class ValidationSpec(Spec):
    crops: ValidationCrops = "openings"  # each recording's first window, its maximum, or its best call in noise
    snr_db: Annotated[tuple[float, ...], Field(min_length=1)] = (0.0, 10.0, 20.0)  # the levels of made-up soundscapes
    keep: KeptEpoch = "last"  # the last epoch, or the best by a metric
    metric: Metric = "roc_auc"  # that each epoch's line shows, unless `keep` names one


class Recipe(Spec):
    epochs: PositiveInt = 200  # passes over the labelled recordings
    batch_size: Annotated[int, Field(ge=2, le=65_536)] = 336  # rows in a step, over all ranks
    needs_init: bool = False  # it fine-tunes, and is refused without --init
    plan: PlanSpec = PlanSpec()
    targets: TargetsSpec = TargetsSpec()
    waveform: tuple[WaveformSpec, ...] = ()
    frontend: FrontendSpec = FrontendSpec()
    spectrogram: tuple[SpectrogramSpec, ...] = ()
    network: NetworkSpec = NetworkSpec()
    loss: Annotated[tuple[LossSpec, ...], Field(min_length=1)] = (BceSpec(),)
    update: UpdateSpec = AdamwSpec()
    validation: ValidationSpec = ValidationSpec()
    postprocess: tuple[PostprocessSpec, ...] = ()

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        for slot in ("waveform", "spectrogram", "loss", "postprocess"):
            kinds = [entry.kind for entry in getattr(self, slot)]
            if len(set(kinds)) < len(kinds):
                raise ValueError(f"{slot} lists the same kind twice")
        targets = self.targets
        unlabelled = self.unlabelled_rows
        for is_senseless, why in (
            (
                max(self.frontend.n_fft, self.frontend.hop) > self.window_samples,
                "frontend.n_fft and frontend.hop must not be longer than a crop",
            ),
            (
                self.uses("domain-contrast") and min(unlabelled, self.batch_size - unlabelled) < 2,
                "domain-contrast needs labelled and unlabelled rows; set plan.unlabelled to 0.5",
            ),
            (
                self.plan.unlabelled and not (self.uses("domain-contrast") or self.needs_teacher),
                "plan.unlabelled needs a loss that learns from such rows: domain-contrast, or distillation",
            ),
            (
                self.frontend.keep_loudness and self.frontend.remove_floor,
                "frontend.remove_floor takes away the loudness that frontend.keep_loudness would keep",
            ),
            (
                len({self.is_probe, self.network.head.kind == "probe", self.update.kind == "lbfgs"}) > 1,
                "the arch embedder, the head probe and the update lbfgs go only together, as in the recipe probe",
            ),
            (
                self.is_probe and (self.spectrogram or self.uses("concatmix", "domain-contrast", "cosine")),
                "a probe's embedding is frozen, so it takes no spectrogram list, concatmix, domain-contrast or cosine",
            ),
            (unlabelled == self.batch_size, "plan.unlabelled leaves no labelled row"),
            (
                self.plan.unlabelled and self.uses("soundscape-mix"),
                "soundscape-mix would blend the domains that plan.unlabelled keeps apart",
            ),
            (self.uses("cosine") and not targets.unmixed, "cosine needs unmixed rows; set targets.unmixed"),
            (
                targets.classes == "any-call"
                and (self.uses("family", "order", "soundscape-mix") or targets.soft or targets.scored),
                "targets.classes any-call has no species for the other settings to act on",
            ),
        ):
            if is_senseless:
                raise ValueError(why)
        return self

    def uses(self, *kinds: str) -> bool:
        return any(entry.kind in kinds for entry in (*self.waveform, *self.spectrogram, *self.loss))

    @property
    def is_probe(self) -> bool:
        return self.network.arch == EMBEDDER

    @property
    def window_samples(self) -> int:
        return round(self.plan.seconds * self.frontend.sample_rate)

    @property
    def window_frames(self) -> int:
        """Of one window's spectrogram, before any resizing."""
        return self.window_samples // self.frontend.hop + 1

    def require_classes(self, classes: Collection[str], source: object) -> None:
        """Refuse a species that the recipe names, in its targets or its post-processing, and `source` lacks."""
        boosted = [name for step in self.postprocess if isinstance(step, BoostSpec) for name in step.classes]
        if unknown := [name for name in (*self.targets.scored, *boosted) if name not in classes]:
            raise FastbirdError(f"The recipe names {some(unknown)}, which is no class of {source}.")

    @property
    def unlabelled_rows(self) -> int:
        return round(self.batch_size * self.plan.unlabelled)

    @property
    def needs_teacher(self) -> bool:
        return self.uses("kl-student-teacher", "kl-teacher-student")

    @property
    def shifts(self) -> list[int]:
        """In samples, one for each copy of a window that is scored."""
        copies = next((step.copies for step in self.postprocess if isinstance(step, ShiftedCopiesSpec)), 1)
        return [self.frontend.hop * copy // copies for copy in range(copies)]

    def to_toml(self) -> str:
        import tomli_w

        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))
