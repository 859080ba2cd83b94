"""Made-up soundscapes: focal recordings in real background noise."""

from pathlib import Path

import numpy as np
import soundfile

from benchmarks.corpus import RATE
from fastbird.audio.reader import AudioFile


def write_in_noise(recordings: list[Path], noises: list[Path], out: Path) -> None:
    """Each as loud as one of the `noises`, or clean if there are none. Species folders are kept."""
    for number, path in enumerate(recordings):
        samples = AudioFile(path, RATE).read()
        if noises:
            noise = np.resize(AudioFile(noises[number % len(noises)], RATE).read(), len(samples))
            samples = samples + noise * samples.std() / noise.std()
        (out / path.parent.name).mkdir(parents=True, exist_ok=True)
        soundfile.write(out / path.parent.name / f"{path.stem}.wav", samples, RATE, "FLOAT")
