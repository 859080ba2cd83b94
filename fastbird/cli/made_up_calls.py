"""Made-up species, and recordings of them in BirdCLEF's layout."""

import csv
import wave
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

SAMPLE_RATE = 32_000
_CALL_SECONDS = 0.7

# Each species' pitch in Hz, as its call goes from 0 to 1.
SPECIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "faller": lambda progress: 7000 - 4000 * progress,
    "hooter": lambda progress: 500 + 0 * progress,
    "riser": lambda progress: 1200 + 2500 * progress,
    "triller": lambda progress: 9000 + 1500 * np.sin(60 * progress),
    "warbler": lambda progress: 2200 + 700 * np.sin(18 * progress),
}


def recording(calls: Iterable[tuple[str, float]], seconds: float, random: np.random.Generator) -> np.ndarray:
    """Wind-like noise with (species, start second) calls in it."""
    white = random.standard_normal(round(seconds * SAMPLE_RATE))
    audio = random.uniform(0.003, 0.02) * (white + 4 * np.convolve(white, np.hanning(24) / 12, "same"))
    for species, start in calls:
        progress = np.linspace(0, 1, round(_CALL_SECONDS * SAMPLE_RATE))
        phase = 2 * np.pi * np.cumsum(SPECIES[species](progress) * random.uniform(0.94, 1.06)) / SAMPLE_RATE
        call = random.uniform(0.05, 0.3) * np.sin(np.pi * progress) ** 0.5 * np.sin(phase)
        span = audio[round(start * SAMPLE_RATE) :][: len(call)]
        span += call[: len(span)]
    return audio


def write_wav(path: Path, audio: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((audio.clip(-1, 1) * 32767).astype("<i2").tobytes())


def write_training_set(folder: Path, per_species: int, seed: int = 0) -> None:
    """`train_audio/` and `train_metadata.csv`."""
    random = np.random.default_rng(seed)
    rows = []
    for species in SPECIES:
        for number in range(per_species):
            seconds = random.uniform(3, 9)
            name = f"{species}/{number:03d}.wav"
            starts = np.arange(random.uniform(0, 1), seconds - _CALL_SECONDS, random.uniform(1.2, 2))
            write_wav(folder / "train_audio" / name, recording([(species, at) for at in starts], seconds, random))
            rows.append((species, "[]", name))
    _write_csv(folder / "train_metadata.csv", ("primary_label", "secondary_labels", "filename"), rows)


def write_soundscapes(folder: Path, count: int, seconds: int = 30, seed: int = 1) -> None:
    """`soundscapes/`, and `labels.csv` with one row for each call."""
    random = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        name = f"dawn-{number}.wav"
        calls = [
            (str(species), round(window + offset + random.uniform(0, 1.5), 2))
            for window in range(0, seconds, 5)
            for species in random.choice(list(SPECIES), random.integers(0, 3), replace=False)
            for offset in (0.1, 2.6)
        ]
        write_wav(folder / "soundscapes" / name, recording(calls, seconds, random))
        rows += [(name, start, round(start + _CALL_SECONDS, 2), species) for species, start in calls]
    _write_csv(folder / "labels.csv", ("file", "start", "end", "label"), rows)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
