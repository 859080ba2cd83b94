"""Accuracy on held-out recordings. Run it on an idle machine: it times the training too.

    python -m benchmarks.accuracy [PART ...] --data DIR --noise DIR --soundscapes DIR [--out FILE]

--data holds train_audio and test_audio, with train_metadata.csv, test_metadata.csv and eBird's taxonomy.
"""

import tempfile
import time
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import polars as pl
from joblib.externals.loky import get_reusable_executor

import fastbird
from benchmarks.harness import Results, command_line, in_fresh_process, machine
from benchmarks.made_up import write_in_noise

PARTS = ("quick", "quick_ensemble", "int8", "distillation", "recipes", "noisy_student")
_B0 = {"arch": "timm/efficientnet_b0", "batch_size": 32}
_COARSE = {"frontend.hop": 1024, "frontend.n_mels": 64}
_SMALL_SQUEEZEFORMER = _COARSE | {
    "frontend.size": [64, 80],
    "network.squeezeformer": {"blocks": 3, "reduce_after": 1, "width": 96},
}


def tested(data: Path, model: Any, audio: Path | None = None) -> dict[str, float]:
    return metrics_of(data, fastbird.predict(audio or data / "test_audio", model).scores)


def metrics_of(data: Path, scores: pl.DataFrame) -> dict[str, float]:
    primary_labels = pl.read_csv(data / "test_metadata.csv", columns=["filename", "primary_label"], infer_schema=False)
    found = fastbird.evaluate(scores, primary_labels).metrics
    return {name: round(found[name], 4) for name in ("roc_auc", "cmap", "top1")}


def on_noise(noise: Path, model: Path) -> dict[str, float]:
    best = fastbird.predict(noise, model).scores.drop("file", "start", "end").max_horizontal()
    return {"median_best_score_on_noise": round(best.median(), 3), "noise_over_half": round((best > 0.5).mean(), 3)}


def quality_of(pseudo_labels: pl.DataFrame) -> dict[str, float]:
    """The share of windows whose best class is the species of their folder."""
    scores = pseudo_labels.drop("file", "start", "end")
    best = pl.Series(scores.columns).gather(scores.to_numpy().argmax(axis=1))
    return {"pseudo_labels_right": round((best == pseudo_labels["file"].str.extract("(.*)/")).mean(), 3)}


def timed_quick(data: Path, work: Path, seed: int) -> dict[str, float]:
    """Its time includes sharding."""
    shard, train = fastbird.shard, fastbird.train
    started = time.perf_counter()
    shards = shard(data / "train_audio", out=work / f"shards-{seed}")
    run = train(shards, recipe="quick", fold=None, seed=seed, device="cpu", out=work / f"quick-{seed}")
    seconds = round(time.perf_counter() - started)
    get_reusable_executor().shutdown()  # or this process waits for shard's idle workers to time out
    return {"seconds": seconds} | tested(data, run)


def timed_reference(data: Path) -> dict[str, float]:
    from benchmarks.peers.plain_classifier import trained

    started = time.perf_counter()
    scorer = trained(data / "train_audio", data / "train_metadata.csv")
    return {"seconds": round(time.perf_counter() - started)} | tested(data, scorer)


class Suite:
    """One method for each part. Each yields names with their figures."""

    def __init__(self, data: Path, noise: Path, soundscapes: Path, work: Path) -> None:
        self.data, self.noise, self.work = data, noise, work
        self.shards = fastbird.shard(data / "train_audio", out=work / "shards")
        self.noise_shards = fastbird.shard(noise, unlabelled=True, out=work / "noise")
        self.soundscapes = fastbird.shard(soundscapes, unlabelled=True, out=work / "soundscapes")

    def train(self, recipe: str, **options: Any) -> "fastbird.Run":
        return fastbird.train(**{"data": self.shards, "fold": None, "out": self.work / recipe} | options, recipe=recipe)

    def quick(self):
        yield "plain PyTorch", in_fresh_process(partial(timed_reference, self.data))
        for seed in range(3):
            figures = in_fresh_process(partial(timed_quick, self.data, self.work, seed))
            yield f"quick, seed {seed}", figures | on_noise(self.noise, self.work / f"quick-{seed}")

    def quick_ensemble(self):
        runs = [self.train("quick", seed=seed, out=self.work / f"quick-{seed}") for seed in range(3)]
        yield "three seeds", tested(self.data, fastbird.export(runs, out=self.work / "quick-ensemble"))

    def int8(self):
        for recipe, options in {"sumix": _B0 | {"epochs": 40}, "quick": {"out": self.work / "quick-0"}}.items():
            try:
                model = fastbird.export(self.train(recipe, **options), out=self.work / f"{recipe}-int8", int8=True)
                yield recipe, tested(self.data, model) | {"gate": model.manifest.checks}
            except fastbird.FastbirdError as refusal:
                yield recipe, {"refused": str(refusal)}

    def distillation(self):
        runs = []
        for seed, recipe in enumerate(("sumix", "sumix-distill", "sumix-time")):
            runs.append(self.train(recipe, epochs=40, seed=seed, teacher=runs[0] if runs else None, **_B0))
            yield recipe, tested(self.data, runs[-1])
        yield "their ensemble", tested(self.data, fastbird.export(runs, out=self.work / "ensemble"))

    def recipes(self):
        noisy = _B0 | {"noise": self.noise_shards, "overrides": _COARSE}
        small = {"batch_size": 32, "overrides": _SMALL_SQUEEZEFORMER}
        for recipe, options in {
            "nocall": noisy | {"arch": "timm/resnet18", "epochs": 8, "fold": 0},
            "taxonomy": noisy | {"epochs": 30},
            "taxonomy-finetune": noisy | {"epochs": 5, "init": self.work / "taxonomy"},
            "sed": _B0 | {"epochs": 20, "overrides": _COARSE},
            "trimix": noisy | {"epochs": 30, "overrides": _COARSE | {"frontend.size": [64, 160]}},
            "cad": _B0 | {"epochs": 20, "overrides": _COARSE, "unlabelled": self.soundscapes},
            "squeezeformer": small | {"epochs": 80},
            "squeezeformer-finetune": small | {"epochs": 10, "init": self.work / "squeezeformer"},
        }.items():
            run = self.train(recipe, **options)
            if table := {"nocall": "calls", "sed": "frames"}.get(recipe):
                fastbird.annotate(self.shards, model=run, table=table)
            held_out = {"roc_auc": round(run.manifest.metrics["roc_auc"], 3)} if recipe == "nocall" else None
            speed = {"rows_per_s": round(run.metrics["rows_per_s"].median())}
            yield recipe, (held_out or tested(self.data, run)) | speed

    @cached_property
    def made_up(self) -> Path:
        """A third of the training recordings lose their labels, and lie in noise that the test's does not share."""
        if (folder := self.work / "made-up").exists():
            return folder
        files, noises = sorted((self.data / "train_audio").rglob("*.ogg")), sorted(self.noise.rglob("*.ogg"))
        tests = sorted((self.data / "test_audio").rglob("*.ogg"))
        write_in_noise([file for at, file in enumerate(files) if at % 3], [], folder / "labelled")
        write_in_noise(files[::3], noises[: len(noises) // 2], folder / "unlabelled")
        write_in_noise(tests, noises[len(noises) // 2 :], folder / "test")
        fastbird.shard(folder / "labelled", out=folder / "labelled-shards")
        fastbird.shard(folder / "unlabelled", unlabelled=True, out=folder / "unlabelled-shards")
        return folder

    def noisy_student(self, seeds: Iterable[int] = range(3)):
        labelled, unlabelled, test = (self.made_up / name for name in ("labelled-shards", "unlabelled-shards", "test"))
        for seed in seeds:
            train = partial(self.train, data=labelled, seed=seed)
            teacher = train("quick", out=self.work / f"teacher-{seed}")
            tables = self.work / f"pseudo-{seed}"
            pseudo_labels = fastbird.annotate(unlabelled, model=teacher, out=tables).read()
            yield f"quick, seed {seed}", tested(self.data, teacher, test) | quality_of(pseudo_labels)
            starts = {"ImageNet": {}, "teacher": {"init": teacher, "overrides": {"update.lr": 1.5e-3}}}
            for name, start in starts.items():
                out = self.work / f"from-{name}-{seed}"
                student = train("noisy-student", unlabelled=unlabelled, tables=tables, out=out, **start)
                yield f"noisy-student from {name}, seed {seed}", tested(self.data, student, test)


def main() -> None:
    parser = command_line(__doc__, PARTS, "accuracy.json")
    parser.add_argument("--noise", type=Path, required=True, help="Ogg files without birds")
    parser.add_argument("--soundscapes", type=Path, required=True, help="field recordings without labels")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are reused")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    results.record("machine", machine())
    with tempfile.TemporaryDirectory() as work:
        suite = Suite(arguments.data, arguments.noise, arguments.soundscapes, arguments.keep or Path(work))
        for part in arguments.parts:
            found = {}
            for name, figures in getattr(suite, part)():
                print(f"{part}: {name}: {figures}", flush=True)
                results.record(part, found := found | {name: figures})


if __name__ == "__main__":
    main()
