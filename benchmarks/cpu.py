"""The CPU benchmarks. Run them on an idle machine.

python -m benchmarks.cpu [PART ...] --data train_audio [--out FILE]

--data holds 32 kHz mono Ogg files, in a folder for each species.
"""

import shutil
import subprocess
import sys
import tempfile
from functools import cached_property, partial
from pathlib import Path

import fastbird
from benchmarks import growth, predicting, scale
from benchmarks.harness import Results, command_line, in_fresh_process, machine, rates
from fastbird import host

PARTS = (
    "loader",
    "training",
    "compiled_peer",
    "crowding",
    "distillation",
    "predict",
    "ensemble",
    "shard",
    "start_up",
    "scale",
    "growth",
)
_TRAINING = {"arch": "rexnet_150", "batch_size": 24, "device": "cpu"}


def command_seconds(arguments: list[str], repeats: int) -> list[float]:
    command = [sys.executable, "-m", "fastbird", *arguments]
    return [1 / rate for rate in rates(lambda: bool(subprocess.run(command, capture_output=True, check=True)), repeats)]


def shard_speed(audio: Path, out: Path, workers: int, seconds: float) -> list[float]:
    shutil.rmtree(out, ignore_errors=True)
    arguments = ["shard", "--src", str(audio), "--out", str(out), "--workers", str(workers)]
    return [seconds / taken for taken in command_seconds(arguments, 1)]


class Suite:
    """One method for each part. They import torch only when run, which `scale` needs to time."""

    def __init__(self, audio: Path, work: Path, results: Results, rounds: int) -> None:
        self.audio, self.work, self.results = audio, work, results
        self.compare = partial(results.compare, rounds=rounds)
        self.shards = fastbird.shard(audio, out=work / "shards")

    @cached_property
    def corpus(self):
        from benchmarks.corpus import BIRDCLEF_2023_RECORDINGS, build_corpus

        wav = fastbird.shard(self.audio, out=self.work / "wav-shards", codec="wav")
        return build_corpus(self.shards, self.work, BIRDCLEF_2023_RECORDINGS, oggs=self.audio, wav=wav)

    def soundscapes(self, files: int, seconds: float) -> Path:
        from benchmarks.corpus import write_soundscapes

        folder = self.work / f"{files}x{seconds}"
        return folder if folder.exists() else write_soundscapes(self.corpus, folder, files, seconds)

    def loader(self) -> None:
        from benchmarks import loading

        self.compare("loader", "crops/s", loading.contenders(self.corpus, 32, "cpu", 1))

    def training(self) -> None:
        from benchmarks import training

        contenders = training.contenders(self.corpus, 2, **_TRAINING)
        del contenders["(b) torch.compile"]
        self.compare("training", "rows/s", contenders)

    def compiled_peer(self) -> None:
        from benchmarks import training

        contenders = training.contenders(self.corpus, 2, **_TRAINING)
        pair = {name: contenders[name] for name in ("fastbird", "(b) torch.compile")}
        self.compare("training, compiled peer", "rows/s", pair, rounds=1)

    def crowding(self) -> None:
        from benchmarks import training

        quick = partial(training.beside_busy_processes, self.shards.path)
        contenders = {
            "alone": partial(quick, busy=0, threads=host.cores()),
            "alone, one thread": partial(quick, busy=0, threads=1),
            "beside a busy process": partial(quick, busy=1, threads=host.cores()),
            "beside a busy process, one thread": partial(quick, busy=1, threads=1),
        }
        self.compare("crowding", "rows/s", contenders)

    def distillation(self) -> None:
        from benchmarks import training

        teacher = fastbird.train(
            self.shards,
            pretrained=False,
            epochs=1,
            overrides={"plan.seconds": 0.5},
            out=self.work / "teacher",
            **_TRAINING,
        )
        plain = partial(training.fastbird_training, self.shards.path, 2, **_TRAINING)
        taught = {name: partial(plain, recipe=name, teacher=teacher.path) for name in ("sumix-distill", "sumix-time")}
        self.compare("distillation", "rows/s", {"sumix": plain} | taught)

    def predict(self) -> None:
        minutes, long = self.soundscapes(16, 60), self.soundscapes(2, 600)
        small = predicting.contenders("efficientnet_b0", self.work, minutes)
        self.compare(
            "predict, EfficientNet-B0", "windows/s", small | predicting.opensoundscape("efficientnet_b0", minutes)
        )
        self.compare("predict, rexnet150", "windows/s", predicting.contenders("rexnet_150", self.work, minutes))
        self.compare(
            "predict, rexnet150, 10-minute files",
            "windows/s",
            predicting.contenders("rexnet_150", self.work, long),
        )

    def ensemble(self) -> None:
        folder = self.soundscapes(6, 60)
        self.compare("5 members", "windows/s", predicting.contenders("rexnet_150", self.work, folder, 5))

    def shard(self) -> None:
        speed = partial(shard_speed, self.audio, self.work / "timed", seconds=3600 * self.shards.summary()["hours"])
        self.compare(
            "shard", "x real time", {f"--workers {count}": partial(speed, count) for count in (1, host.cores())}
        )

    def start_up(self) -> None:
        model, clip = predicting.model_of("rexnet_150", self.work), self.soundscapes(1, 5)
        commands = {
            "--help": ["--help"],
            "predict, one window": ["predict", str(clip), "--model", str(model), "--out", str(self.work / "s.csv")],
        }
        self.compare("start-up", "s", {name: partial(command_seconds, words, 3) for name, words in commands.items()})

    def scale(self) -> None:
        from benchmarks.corpus import multiplied

        source = self.soundscapes(64, scale.SECONDS_EACH)
        for number, file in enumerate(sorted(source.iterdir())):
            (species := source / f"bird{number % 2}").mkdir(exist_ok=True)
            shutil.move(file, species)
        data = fastbird.shard(source, out=self.work / "long-shards")
        large = multiplied(data, self.work / "large", scale.RECORDINGS, copies=16)
        found = {
            name: in_fresh_process(partial(scale.start_and_memory, path, self.work / name))
            for name, path in (("one hour", data.path), ("1,000 hours", large))
        }
        print(found)
        self.results.record("scale", found)
        self.compare(
            "page cache",
            "crops/s",
            {name: partial(scale.first_pass, large, name == "cold") for name in ("cold", "warm")},
        )

    def growth(self) -> None:
        found = {}
        for times in (1, 10):
            scores = self.work / f"scores-{times}"
            in_fresh_process(partial(growth.write_scores, scores, hours=100 * times))
            # A command's peak memory starts from its parent's.
            of_audio = in_fresh_process(partial(growth.audio_commands, self.audio, self.work / f"audio-{times}", times))
            found[f"{times}x"] = of_audio | in_fresh_process(partial(growth.score_commands, scores))
        print(found)
        self.results.record("growth", found)


def main() -> None:
    parser = command_line(__doc__, PARTS, "cpu.json")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each contender gets")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    with tempfile.TemporaryDirectory() as work:
        suite = Suite(arguments.data, Path(work), results, arguments.rounds)
        audio = {name: round(suite.shards.summary()[name], 2) for name in ("recordings", "hours")}
        results.record("machine", machine() | {"audio": audio})
        for part in arguments.parts:
            getattr(suite, part)()


if __name__ == "__main__":
    main()
