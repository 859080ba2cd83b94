"""Time and memory of every command, at a usual size and at ten times that."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.files.scores import scores_frame, write_parts

_TINY = "--arch timm/test_resnet --no-pretrained --batch-size 32 --epochs 1 --set frontend.hop=2048 --device cpu"
_CLASSES = [f"bird{number}" for number in range(264)]
_WINDOWS_A_FILE = 120


def measured(command: str, folder: Path) -> dict[str, float]:
    """The largest process's peak counts the files that it has mapped."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "fastbird", *command.split()],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"fastbird {command} failed")
    return {"seconds": round(time.perf_counter() - started, 1), "megabytes": round(usage.ru_maxrss / 1000)}


def audio_commands(audio: Path, folder: Path, copies: int) -> dict[str, dict[str, float]]:
    """With a tiny network, so that what grows with the audio is not hidden behind it."""
    for file in sorted(audio.rglob("*.ogg"))[::4]:
        (folder / "audio" / file.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            shutil.copy(file, folder / "audio" / file.parent.name / f"{copy}-{file.name}")
    commands = (
        "shard --src audio",
        "verify shards/audio",
        f"train {_TINY} --out run",
        "export run",
        "annotate shards/audio --model model",
        "predict audio --model model",
    )
    return {command.split()[0]: measured(command, folder) for command in commands}


def write_scores(folder: Path, hours: int) -> None:
    """Ten-minute files, with a call in one window in five."""
    random, calls = np.random.default_rng(0), []

    def parts():
        for hour in range(hours):
            rows = [
                (f"site/{hour}-{file}.wav", 5.0 * at, 5.0 * at + 5)
                for file in range(6)
                for at in range(_WINDOWS_A_FILE)
            ]
            scores = random.random((len(rows), len(_CLASSES)), np.float32) * 0.501
            heard = random.choice(len(rows), len(rows) // 5, replace=False)
            species = random.integers(len(_CLASSES), size=len(heard))
            scores[heard, species] = random.uniform(0.3, 1, len(heard))
            calls.extend((*rows[row], _CLASSES[number]) for row, number in zip(heard, species, strict=True))
            yield scores_frame(rows, scores, _CLASSES)

    folder.mkdir()
    write_parts(parts(), folder / "scores.csv", ".csv")
    pl.DataFrame(calls, ["file", "start", "end", "label"], orient="row").write_csv(folder / "labels.csv")


def score_commands(folder: Path) -> dict[str, dict[str, float]]:
    commands = ("detect scores.csv", "evaluate scores.csv --truth labels.csv")
    return {command.split()[0]: measured(command, folder) for command in commands}
