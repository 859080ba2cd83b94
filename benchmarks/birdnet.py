"""BirdNET v2.4 in fastbird, beside LiteRT. Run it on an idle machine.

    python -m benchmarks.birdnet [PART ...] --model FILE --data DIR --noise DIR [--out FILE]

--data is as for benchmarks.accuracy.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import fastbird
from benchmarks.accuracy import metrics_of, on_noise, tested
from benchmarks.harness import Results, command_line, in_fresh_process, machine, rates
from fastbird import host
from fastbird.files.scores import scores_frame
from fastbird.models.opening import open_scorer

PARTS = ("probe", "speed", "agreement", "distillation")
DISTILLING = {
    "BirdNET's scores": ("scores", False),
    "BirdNET's embeddings": ("embeddings", False),
    "a probe's scores": ("scores", True),
}


def plain_probe(model: Path, data: Path) -> dict[str, float]:
    from benchmarks.peers.litert import PlainProbe

    host.keep_freed_memory()
    started = time.perf_counter()
    probe = PlainProbe(model, data / "train_audio")
    seconds = round(time.perf_counter() - started)
    files = sorted((data / "test_audio").glob("*/*"))
    rows = [(f"{file.parent.name}/{file.name}", 0, 1) for file in files]
    maxima = np.array([scores.max(axis=0) for scores in probe(files)])
    return {"seconds": seconds} | metrics_of(data, scores_frame(rows, maxima, probe.classes))


def our_speed(model: Path, files: list[Path]) -> list[float]:
    scorer = open_scorer(model)
    fastbird.predict(files[0], scorer)
    return rates(lambda: fastbird.predict(files, scorer).scores.height, 1)


def litert_speed(model: Path, files: list[Path], interpreters: int) -> list[float]:
    from benchmarks.peers.litert import Birdnet

    host.keep_freed_memory()
    birdnet = Birdnet(model, interpreters)
    birdnet(files[:interpreters])
    return rates(lambda: sum(map(len, birdnet(files))), 1)


class Suite:
    def __init__(self, model: Path, data: Path, noise: Path, work: Path, results: Results) -> None:
        self.model = model
        self.data = data
        self.noise = noise
        self.work = work
        self.results = results
        self.shards = fastbird.shard(data / "train_audio", out=work / "shards")
        self.files = sorted((data / "test_audio").glob("*/*"))

    def probe(self) -> None:
        """Our time is the whole command's."""
        found = {"plain probe on LiteRT": in_fresh_process(partial(plain_probe, self.model, self.data))}
        for seed in range(3):
            run = self.work / f"probe-{seed}"
            options = ["--data", self.shards.path, "--embedder", self.model, "--seed", str(seed), "--out", run]
            started = time.perf_counter()
            command = [sys.executable, "-m", "fastbird", "train", "--recipe", "probe", "--fold", "none", *options]
            subprocess.run(command, check=True, capture_output=True)
            seconds = {"seconds": round(time.perf_counter() - started)}
            found[f"probe, seed {seed}"] = seconds | tested(self.data, run) | on_noise(self.noise, run)
        self.results.record("probe", found)

    def speed(self) -> None:
        files = self.files
        contenders = {
            "fastbird": partial(our_speed, self.model, files),
            "LiteRT, an interpreter for each core": partial(litert_speed, self.model, files, host.cores()),
            "LiteRT, one interpreter on all cores": partial(litert_speed, self.model, files, 1),
        }
        self.results.compare("speed", "windows/s", contenders, rounds=3)

    def agreement(self) -> None:
        from benchmarks.peers.litert import Birdnet

        ours = fastbird.predict(self.files, self.model).scores
        theirs = np.concatenate(Birdnet(self.model, host.cores())(self.files))
        differences = np.abs(ours.drop("file", "start", "end").to_numpy() - theirs).max(axis=1)
        # Digital silence leaves only rounding in the spectrogram, which BirdNET's compression makes audible.
        louder = np.concatenate(Birdnet(self.model, host.cores(), gain=1.0001)(self.files))
        from_itself = np.abs(louder - theirs).max(axis=1)
        is_whole = (ours["end"] - ours["start"] > 2.999).to_numpy()
        found = {
            name: {
                "windows": int(rows.sum()),
                "largest_difference": float(differences[rows].max()),
                "over_0.001": int((differences[rows] > 1e-3).sum()),
                "LiteRT_from_itself_at_a_gain_of_1.0001": float(from_itself[rows].max()),
            }
            for name, rows in {"whole": is_whole, "filled with silence": ~is_whole}.items()
        }
        self.results.record("agreement", found)

    def distillation(self) -> None:
        """`quick`, from each kind of side table."""
        self.results.record("distillation", {way: tested(self.data, self.distilled(way)) for way in DISTILLING})

    def distilled(self, way: str) -> "fastbird.Run":
        table, is_of_probe = DISTILLING[way]
        model = self.work / "probe-0" if is_of_probe else self.model
        tables = self.work / f"{table}-of-{model.stem}"
        if not tables.exists():
            fastbird.annotate(self.shards, model=model, table=table, out=tables)
        return fastbird.train(self.shards, recipe=f"outside-{table}", tables=tables, fold=None, out=f"{tables}-0")


def main() -> None:
    parser = command_line(__doc__, PARTS, "birdnet.json")
    parser.add_argument("--model", type=Path, required=True, help="BirdNET's FP32 file, beside its labels")
    parser.add_argument("--noise", type=Path, required=True, help="audio files without birds")
    parser.add_argument("--keep", type=Path, help="a folder for the runs; distillation needs those of probe")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    results.record("machine", machine())
    with tempfile.TemporaryDirectory() as work:
        suite = Suite(arguments.model, arguments.data, arguments.noise, arguments.keep or Path(work), results)
        for part in arguments.parts:
            getattr(suite, part)()
            print(f"{part}: {results.sections[part]}", flush=True)


if __name__ == "__main__":
    main()
