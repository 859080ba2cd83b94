"""One student beside the five-member ensemble that taught it. Run `speed` on an idle machine.

    python -m benchmarks.student [PART ...] --data DIR [--out FILE]

--data is as for benchmarks.accuracy.
"""

import tempfile
from functools import partial
from pathlib import Path

import polars as pl

import fastbird
from benchmarks import predicting
from benchmarks.accuracy import tested
from benchmarks.corpus import build_corpus, write_soundscapes
from benchmarks.harness import Results, command_line, machine

PARTS = ("accuracy", "speed")
TRIALS = ((0, 1, 2, 3, 4), (5, 6, 7, 8, 9), (10, 1, 7, 3, 9))  # their members' seeds, which choose the front ends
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
        return [self.member(seed) for seed in TRIALS[trial]]

    def ensemble(self, trial: int) -> "fastbird.Model":
        return fastbird.export(self.members(trial), out=self.work / f"ensemble-{trial}")

    def student(self, trial: int) -> "fastbird.Run":
        teachers = [run.path for run in self.members(trial)]
        return self.train(teacher=teachers, seed=100 + trial, out=self.work / f"student-{trial}")

    def accuracy(self) -> None:
        found = {}
        for trial in range(len(TRIALS)):
            members = pl.DataFrame([tested(self.data, run) for run in self.members(trial)])
            found[f"trial {trial}"] = {
                "members": members.to_dict(as_series=False),
                "ensemble": tested(self.data, self.ensemble(trial)),
                "student": tested(self.data, self.student(trial)),
            }
            self.results.record("accuracy", found)

    def speed(self) -> None:
        """The first trial's models, from Ogg files to scores."""
        with tempfile.TemporaryDirectory() as scratch:
            corpus = build_corpus(self.shards, Path(scratch), len(self.shards), oggs=self.data / "train_audio")
            folder = write_soundscapes(corpus, Path(scratch, "soundscapes"), files=8, seconds=60)
            models = {
                "the student": fastbird.export(self.student(0), out=self.work / "student-model"),
                "the ensemble": self.ensemble(0),
            }
            contenders = {
                name: partial(predicting.fastbird_prediction, model.path, folder) for name, model in models.items()
            }
            sizes = [run.recipe.frontend.model_dump(include={"n_fft", "hop", "n_mels"}) for run in self.members(0)]
            script = partial(
                predicting.peer_prediction, "competition_script", folder, "efficientnet_b0", corpus.classes
            )
            contenders["(g) script"] = partial(script, sizes)
            contenders["(g) script, were the front ends one"] = partial(script, sizes[:1] * len(sizes))
            self.results.compare("speed", "windows/s", contenders, rounds=2)


def main() -> None:
    parser = command_line(__doc__, PARTS, "student.json")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are reused")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    results.record("machine", machine())
    with tempfile.TemporaryDirectory() as work:
        suite = Suite(arguments.data, arguments.keep or Path(work), results)
        for part in arguments.parts:
            getattr(suite, part)()


if __name__ == "__main__":
    main()
