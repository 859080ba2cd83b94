"""`demo`: shard, train, export, predict and evaluate, offline and in about a minute."""

import logging
import tempfile
from contextlib import nullcontext
from pathlib import Path

from fastbird.analysis.evaluate import Evaluation, evaluate
from fastbird.cli.made_up_calls import write_soundscapes, write_training_set
from fastbird.errors import FastbirdError
from fastbird.exporting.export import export
from fastbird.files.folders import PathLike
from fastbird.options import checks_options
from fastbird.prediction.predict import predict
from fastbird.shards.shard import shard
from fastbird.training.train import train

log = logging.getLogger(__name__)

# The default recipe, shrunk for two cores and random starting weights.
SMALL = {
    "epochs": 30,
    "batch_size": 16,
    "network.arch": "timm/test_resnet",
    "network.pretrained": False,
    "network.drop_path": 0.0,
    "frontend.n_fft": 1024,
    "frontend.hop": 1024,
    "frontend.n_mels": 64,
    "update.lr": 5e-3,
}


@checks_options()
def demo(out: PathLike | None = None) -> Evaluation:
    """Run the whole chain on generated calls. Its files are kept only if `out` names a new folder."""
    if out is not None and Path(out).exists() and any(Path(out).iterdir()):
        raise FastbirdError(f"{out} already holds files. Choose a new or empty folder for --out.")
    with tempfile.TemporaryDirectory(prefix="fastbird-demo-") if out is None else nullcontext(out) as place:
        folder = Path(place)
        log.info("Generating the calls of five made-up species")
        write_training_set(folder, per_species=30)
        write_soundscapes(folder, count=8)
        log.info("$ fastbird shard --src train_audio")
        shards = shard(folder / "train_audio", out=folder / "shards" / "train_audio")
        log.info("$ fastbird train")
        train(shards, overrides=SMALL, out=folder / "run")
        log.info("$ fastbird export run --out model")
        model = export(folder / "run", out=folder / "model")
        log.info("$ fastbird predict soundscapes --model model --out scores.csv")
        predict(folder / "soundscapes", model, out=folder / "scores.csv")
        log.info("$ fastbird evaluate scores.csv --truth labels.csv")
        return evaluate(folder / "scores.csv", folder / "labels.csv")
