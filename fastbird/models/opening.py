"""Opening whatever `--model` names."""

from pathlib import Path

from fastbird.errors import FastbirdError
from fastbird.files.folders import PathLike
from fastbird.models.exported import Model
from fastbird.models.scorer import Scorer


def open_scorer(model: PathLike | Scorer, device: str | None = None) -> Scorer:
    """The scorer of an exported model, on the CPU; or of a run, on a GPU where there is one."""
    if not isinstance(model, Scorer) and (Path(model) / "recipe.toml").exists():
        from fastbird.models.run import Run

        return Run.find(model).scorer(device or "auto")
    if device not in (None, "auto", "cpu"):
        raise FastbirdError("An exported model runs on the CPU. For a GPU, give the run as --model.")
    return model if isinstance(model, Scorer) else Model(model)
