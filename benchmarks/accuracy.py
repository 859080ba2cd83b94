"""The `quick` recipe beside plain PyTorch: test accuracy for the training time.

    python -m benchmarks.accuracy --data DIR [--out FILE]

DIR holds train_audio and test_audio, with train_metadata.csv and test_metadata.csv.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.harness import Results, in_fresh_process


def figures(scores: pl.DataFrame, data: Path, seconds: float) -> dict[str, float]:
    import fastbird

    found = fastbird.evaluate(scores, data / "test_metadata.csv").metrics
    return {name: round(found[name], 4) for name in ("roc_auc", "cmap", "top1")} | {"seconds": round(seconds)}


def quick(data: Path, work: Path, seed: int) -> dict[str, float]:
    """Its time includes sharding."""
    from fastbird import predict, shard, train

    started = time.perf_counter()
    shards = shard(data / "train_audio", out=work / f"shards-{seed}")
    run = train(shards, recipe="quick", fold=None, seed=seed, device="cpu", out=work / f"run-{seed}")
    seconds = time.perf_counter() - started
    return figures(predict(data / "test_audio", run).scores, data, seconds)


def reference(data: Path) -> dict[str, float]:
    from benchmarks.peers.plain_classifier import trained
    from fastbird import predict

    started = time.perf_counter()
    scorer = trained(data / "train_audio", data / "train_metadata.csv")
    seconds = time.perf_counter() - started
    return figures(predict(data / "test_audio", scorer).scores, data, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("cpu.json"))
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    arguments, found = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as work:
        seeds = {
            f"quick, seed {seed}": partial(quick, arguments.data, arguments.keep or Path(work), seed)
            for seed in range(3)
        }
        for name, contender in ({"plain PyTorch": partial(reference, arguments.data)} | seeds).items():
            found[name] = in_fresh_process(contender)
            print(name, found[name], flush=True)
            Results(arguments.out).record("accuracy", found)


if __name__ == "__main__":
    main()
