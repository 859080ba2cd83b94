"""One student beside the five-member ensemble that taught it. Run `speed` on an idle machine.

    python -m benchmarks.student [PART ...] --data DIR [--out FILE]

--data is as for benchmarks.accuracy.
"""

from functools import partial
from pathlib import Path

import polars as pl

import fastbird
from benchmarks.accuracy import tested
from benchmarks.harness import Results

PARTS = ("accuracy", "speed")
TRIALS = 3
FRONT_ENDS = (
    {},
    {"n_fft": 1024, "hop": 640, "n_mels": 64},
    {"n_fft": 4096, "hop": 1280, "n_mels": 128},
    {"hop": 896, "n_mels": 80, "f_max": 10000.0},
    {"hop": 1152, "n_mels": 112, "f_max": 14000.0},
)


class Suite:
    def __init__(self, data: Path, work: Path, results: Results) -> None:
        self.data = data
        self.work = work
        self.results = results
        self.shards = fastbird.shard(data / "train_audio", out=work / "shards")
        self.train = partial(fastbird.train, self.shards, recipe="quick", fold=None)

    def member(self, seed: int) -> "fastbird.Run":
        overrides = {f"frontend.{key}": value for key, value in FRONT_ENDS[seed % len(FRONT_ENDS)].items()}
        return self.train(overrides=overrides, seed=seed, out=self.work / f"member-{seed}")

    def members(self, trial: int) -> list["fastbird.Run"]:
        return [self.member(trial * len(FRONT_ENDS) + place) for place in range(len(FRONT_ENDS))]

    def ensemble(self, trial: int) -> "fastbird.Model":
        return fastbird.export(self.members(trial), out=self.work / f"ensemble-{trial}")

    def student(self, trial: int) -> "fastbird.Run":
        teachers = [run.path for run in self.members(trial)]
        return self.train(teacher=teachers, seed=100 + trial, out=self.work / f"student-{trial}")

    def accuracy(self) -> None:
        found = {}
        for trial in range(TRIALS):
            members = pl.DataFrame([tested(self.data, run) for run in self.members(trial)])
            found[f"trial {trial}"] = {
                "members": members.to_dict(as_series=False),
                "ensemble": tested(self.data, self.ensemble(trial)),
                "student": tested(self.data, self.student(trial)),
            }
            self.results.record("accuracy", found)
