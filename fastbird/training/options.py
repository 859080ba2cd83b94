"""The options of a job, which `train`, `profile` and `batches` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from fastbird import limits
from fastbird.batch import Transform
from fastbird.files.folders import PathLike
from fastbird.models.embedder_record import SampleRate
from fastbird.recipe.schema import Recipe
from fastbird.training.losses import LossTerm


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `train`, `profile` and `batches`."""

    recipe: PathLike | Recipe = "sumix"
    overrides: Mapping[str, Any] | None = None  # as in {"update.lr": 3e-4}
    # These override the recipe too.
    arch: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    pretrained: bool | None = None
    window: PositiveFloat | None = None  # in seconds
    band: str | tuple[float, float] | None = None  # in Hz, as in "15k-120k"; the front end is fitted to both

    weights: PathLike | None = None  # a local copy of the ImageNet weights
    embedder: PathLike | None = None  # for a probe: BirdNET's TFLite file, or an ONNX or OpenVINO model
    embedder_rate: SampleRate | None = None  # that it takes, unless it is BirdNET
    init: PathLike | None = None  # a finished run to start from
    teacher: PathLike | Sequence[PathLike] | None = None  # runs to distil
    extra: PathLike | Sequence[PathLike] = ()  # further labelled sets, which never validate
    noise: PathLike | None = None
    unlabelled: PathLike | None = None
    validate: PathLike | None = None  # a labelled set that validates in place of the fold
    tables: PathLike | None = None  # a folder of side tables, from `annotate`
    # Held out for validation. None trains on everything, and `train` takes "all" for a run on each.
    fold: Annotated[int, Field(ge=0, lt=limits.FOLDS)] | Literal["all"] | None = 0
    seed: NonNegativeInt = 0

    # Parts of your own. The encoder replaces the backbone; the others join the end of the recipe's lists.
    encoder: nn.Module | None = None
    waveform: Sequence[Transform] = ()
    spectrogram: Sequence[Transform] = ()
    loss: Sequence[LossTerm] = ()

    device: str = "auto"
    loader: Literal["auto", "triton", "cpu", "dali"] = "auto"
    threads: PositiveInt | None = None  # that read and decode
    micro_batch: PositiveInt | None = None  # by default, chosen from the memory at hand
    fused: bool | None = None  # Triton kernels for the network and the mel; by default, where they prove faster
    compile: bool | None = None  # by default, for long runs on CUDA of a network that is not fused
    cuda_graphs: bool = True
