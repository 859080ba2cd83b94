"""The names in a run's folder, and in a folder of folds. They can be read without torch."""

from collections.abc import Iterable
from pathlib import Path

from fastbird import limits
from fastbird.files.folders import PathLike

RUN_FORMAT_VERSION = 2
DEFAULT_RUNS = Path("runs")
SETUP = "setup.json"  # the manifest, until the run is finished
CHECKPOINT = "checkpoint.pt"
RECIPE = "recipe.toml"
METRICS = "metrics.jsonl"
WEIGHTS = "weights.safetensors"
OUT_OF_FOLD = "oof.parquet"
OUT_OF_FOLD_LABELS = "oof-labels.csv"


def fold_folder(folder: PathLike, fold: int) -> Path:
    return Path(folder) / f"fold{fold}"


def epoch_folder(folder: Path, epoch: int) -> Path:
    """Where a run keeps an earlier epoch, as a run of its own."""
    return folder / f"epoch-{epoch}"


def folds_in(folder: PathLike) -> dict[int, Path]:
    """What `train --fold all` or `annotate` wrote for each fold. Empty for any other folder."""
    return {fold: path for fold in range(limits.FOLDS) if (path := fold_folder(folder, fold)).is_dir()}


def each_run(paths: Iterable[PathLike]) -> list[PathLike]:
    """The runs, with a folder of folds standing for its own."""
    return [run for path in paths for run in list[PathLike](folds_in(path).values()) or [path]]
