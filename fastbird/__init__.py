"""From a folder of bird recordings to a classifier that runs on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fastbird.analysis.detect import detect as detect
    from fastbird.analysis.evaluate import evaluate as evaluate
    from fastbird.analysis.runs import runs as runs
    from fastbird.analysis.summarize import summarize as summarize
    from fastbird.augment.registry import transform as transform
    from fastbird.batch import Batch as Batch
    from fastbird.cli.demo import demo as demo
    from fastbird.errors import FastbirdError as FastbirdError
    from fastbird.exporting.export import export as export
    from fastbird.models.exported import Model as Model
    from fastbird.models.run import Run as Run
    from fastbird.network.frontend import Frontend as Frontend
    from fastbird.prediction.annotate import annotate as annotate
    from fastbird.prediction.predict import predict as predict
    from fastbird.recipe.load import load_recipe as load_recipe
    from fastbird.recipe.load import recipes as recipes
    from fastbird.shards.shard import shard as shard
    from fastbird.shards.shardset import ShardSet as ShardSet
    from fastbird.shards.verify import verify as verify
    from fastbird.training.batches import batches as batches
    from fastbird.training.profile import profile as profile
    from fastbird.training.train import train as train

# Imported on first use, so that `--help` is instant and prediction never loads torch.
HOMES = {
    "Batch": "batch",
    "FastbirdError": "errors",
    "Frontend": "network.frontend",
    "Model": "models.exported",
    "Run": "models.run",
    "ShardSet": "shards.shardset",
    "annotate": "prediction.annotate",
    "batches": "training.batches",
    "demo": "cli.demo",
    "detect": "analysis.detect",
    "evaluate": "analysis.evaluate",
    "export": "exporting.export",
    "load_recipe": "recipe.load",
    "predict": "prediction.predict",
    "profile": "training.profile",
    "recipes": "recipe.load",
    "runs": "analysis.runs",
    "shard": "shards.shard",
    "summarize": "analysis.summarize",
    "train": "training.train",
    "transform": "augment.registry",
    "verify": "shards.verify",
}
__all__ = list(HOMES)


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'fastbird' has no attribute {name!r}")
    return getattr(import_module(f"fastbird.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
