"""From a folder of bird recordings to a classifier that runs on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fastbird.augment.transforms import transform as transform
    from fastbird.batch import Batch as Batch
    from fastbird.conversion.exporting import export as export
    from fastbird.errors import FastbirdError as FastbirdError
    from fastbird.inference.model import Model as Model
    from fastbird.network.frontend import Frontend as Frontend
    from fastbird.recipe.load import load_recipe as load_recipe
    from fastbird.recipe.load import recipes as recipes
    from fastbird.results.detection import detect as detect
    from fastbird.results.evaluation import evaluate as evaluate
    from fastbird.scoring.annotation import annotate as annotate
    from fastbird.scoring.prediction import predict as predict
    from fastbird.shards.shardset import ShardSet as ShardSet
    from fastbird.shards.verification import verify as verify
    from fastbird.shards.write import shard as shard
    from fastbird.training.build import batches as batches
    from fastbird.training.loop import train as train
    from fastbird.training.profiling import profile as profile
    from fastbird.training.run import Run as Run
    from fastbird.tutorial.chain import demo as demo

# Imported on first use, so that `--help` is instant and prediction never loads torch.
_HOMES = {
    "Batch": "batch",
    "FastbirdError": "errors",
    "Frontend": "network.frontend",
    "Model": "inference.model",
    "Run": "training.run",
    "ShardSet": "shards.shardset",
    "annotate": "scoring.annotation",
    "batches": "training.build",
    "demo": "tutorial.chain",
    "detect": "results.detection",
    "evaluate": "results.evaluation",
    "export": "conversion.exporting",
    "load_recipe": "recipe.load",
    "predict": "scoring.prediction",
    "profile": "training.profiling",
    "recipes": "recipe.load",
    "shard": "shards.write",
    "train": "training.loop",
    "transform": "augment.transforms",
    "verify": "shards.verification",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastbird' has no attribute {name!r}")
    return getattr(import_module(f"fastbird.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
