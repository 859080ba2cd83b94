"""Opening whatever `--model` names."""

from pathlib import Path

from fastbird.errors import FastbirdError
from fastbird.files.folders import PathLike
from fastbird.models.exported import Model
from fastbird.models.scorer import Scorer


def open_scorer(model: PathLike | Scorer, device: str | None = None, label_file: PathLike | None = None) -> Scorer:
    """The scorer of an exported model or of BirdNET's file, on the CPU; or of a run, on a GPU where there is one."""
    is_file = not isinstance(model, Scorer) and (Path(model).is_file() or Path(model).suffix == ".tflite")
    if label_file and not is_file:
        raise FastbirdError("--label-file goes with BirdNET's TFLite file as --model.")
    if not isinstance(model, Scorer) and (Path(model) / "recipe.toml").exists():
        from fastbird.models.run import Run

        return Run.find(model).scorer(device or "auto")
    if device not in (None, "auto", "cpu"):
        raise FastbirdError("An exported model runs on the CPU. For a GPU, give the run as --model.")
    if isinstance(model, Scorer):
        return model
    if is_file:
        from fastbird.models.stock_birdnet import StockBirdnet

        return StockBirdnet(Path(model), label_file)
    return Model(model)
