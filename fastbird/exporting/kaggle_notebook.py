"""What a Kaggle notebook runs: `export --kaggle` copies it as fastbird_submit.py. It needs no package."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
_SAMPLE = "sample_submission.csv"


def submit(inputs: str, minutes: float, out: str = "submission.csv") -> None:
    """Score the competition's test audio. Whatever goes wrong once the data is found, `out` is a valid submission."""
    deadline = time.monotonic() + 60 * minutes
    data = _competition_folder(Path(inputs))
    shutil.copyfile(data / _SAMPLE, out)
    with tempfile.TemporaryDirectory() as work:
        audio = next((path for path in sorted(data.glob("test*")) if path.is_dir()), Path(work, "no-audio"))
        Path(work, "no-audio").mkdir()
        libraries = Path(work, "libraries")
        result = Path(work, "submission.csv")
        # Beside the notebook's own packages, and in a process of its own, so that neither disturbs the other.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(BUNDLE / "code"), str(libraries)])}
        install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", libraries]
        as_submission = ["--format", "kaggle", "--sample", data / _SAMPLE]
        predict = ["-m", "fastbird", "predict", audio, "--model", BUNDLE, *as_submission]

        def run(*arguments: object) -> bool:
            command = [sys.executable, *map(str, arguments)]
            seconds = 0.99 * (deadline - time.monotonic())
            try:
                done = subprocess.run(
                    command, env=environment, timeout=seconds, capture_output=True, text=True, check=False
                )
            except subprocess.TimeoutExpired:
                print("Out of time.")
                return False
            print(done.stdout + done.stderr, end="", flush=True)
            return done.returncode == 0

        installed = run(*install, *sorted((BUNDLE / "wheels").glob("*.whl")))
        if installed and not run(BUNDLE / "fastbird_submit.py"):
            print("WARNING: the reference check failed on this CPU, so the scores may be wrong.")
        if installed and run(*predict, "--out", result, "--minutes", (deadline - time.monotonic()) / 60):
            shutil.copyfile(result, out)
            print(f"Wrote {out}.")
        else:
            print(f"WARNING: nothing was scored; {out} is a copy of the sample.")


def _competition_folder(inputs: Path) -> Path:
    """The nearest folder with a sample submission. One that has test audio beside it comes first."""
    found = []
    for depth in range(5):
        found += [path.parent for path in sorted(inputs.glob("*/" * depth + _SAMPLE))]
        for folder in found:
            if any(path.is_dir() for path in folder.glob("test*")):
                return folder
    if not found:
        raise FileNotFoundError(f"There is no {_SAMPLE} under {inputs}. Add the competition's data to the notebook.")
    return found[0]


def _check_reference() -> int:
    import numpy as np

    from fastbird.models.exported import Model

    reference = np.load(BUNDLE / "reference.npz")
    difference = np.abs(Model(BUNDLE).score(reference["windows"]) - reference["scores"]).max()
    print(f"Reference scores differ by {difference:.2g} on this CPU; {reference['tolerance']:g} is allowed.")
    return int(not difference <= reference["tolerance"])


if __name__ == "__main__":
    sys.exit(_check_reference())
