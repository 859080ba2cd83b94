"""From a recipe's entries to transforms."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastbird.augment import distortions, mixers, noises
from fastbird.batch import Batch, Transform
from fastbird.recipe import transforms as specs
from fastbird.recipe.load import load_recipe
from fastbird.recipe.spec import kinds_in

TRANSFORMS: dict[type[specs.TransformSpec], Callable[[Batch, Any], Batch]] = {
    specs.ConcatmixSpec: mixers.concatmix,
    specs.SumixSpec: mixers.sumix,
    specs.TrimixSpec: mixers.trimix,
    specs.MixupSpec: mixers.mixup,
    specs.CutmixSpec: mixers.cutmix,
    specs.SoundscapeMixSpec: mixers.soundscape_mix,
    specs.MixtureMaskSpec: mixers.mixture_mask,
    specs.NoiseSpec: noises.add_noise,
    specs.ShiftSpec: distortions.shift,
    specs.ClipSpec: distortions.clip,
    specs.TimeMaskSpec: distortions.time_mask,
    specs.FrameMaskSpec: distortions.frame_mask,
    specs.TimeStretchSpec: distortions.time_stretch,
}


def build_transform(spec: specs.TransformSpec) -> Transform:
    return partial(TRANSFORMS[type(spec)], spec=spec)  # type: ignore[call-arg]


def transform(kind: str, **settings: Any) -> Transform:
    """One transform for a loop of your own, as in `transform("sumix", min_gain=0.5)`. It acts on every call."""
    slot = "spectrogram" if kind in kinds_in(specs.SpectrogramSpec) else "waveform"
    return build_transform(getattr(load_recipe(overrides={slot: [{"kind": kind} | settings]}), slot)[0])
