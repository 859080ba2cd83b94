"""Generate `benchmarks/sample`: made-up calls, and the signals that reach the FLAC decoder's corners.

python -m benchmarks.make_sample OUT
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import fastbird
from fastbird.cli.made_up_calls import SAMPLE_RATE, SPECIES, recording


def edge_cases(random: np.random.Generator) -> dict[str, np.ndarray]:
    time = np.arange(6000)
    return {
        "silence": np.zeros(4096),
        "constant": np.full(3100, 0.25),
        "full-scale-noise": random.integers(-32768, 32768, 4097) / 32768,
        "clicks": (random.random(6000) < 0.003) * 0.99,
        "wasted-bits": np.round(100 * np.sin(time / 9)) / 128,
        "square": np.where(np.sin(time / 20) > 0, 32767, -32768) / 32768,
        "one-sample": np.array([0.5]),
        "short-last-frame": 0.5 * np.sin(time[:1029] / 5),
        "very-quiet": 1e-5 * np.sin(time / 3),
        "over-full-scale": 2.5 * np.sin(time / 7),
    }


def main(out: str) -> None:
    random = np.random.default_rng(0)
    signals = {f"edges/{name}": samples for name, samples in edge_cases(random).items()}
    for species in list(SPECIES)[:4]:
        for number in range(2):
            calls = [(species, start) for start in (0.5, 2.2, 4.0)]
            # Noise at this level compresses about as well as field recordings do.
            signals[f"{species}/{number}"] = 0.15 * recording(calls, 5.5 + number, random)
    with tempfile.TemporaryDirectory() as folder:
        for name, samples in signals.items():
            path = Path(folder, "audio", f"{name}.wav")
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, samples, SAMPLE_RATE, "FLOAT")
        print(fastbird.shard(Path(folder, "audio"), out=out).summary())


if __name__ == "__main__":
    main(sys.argv[1])
