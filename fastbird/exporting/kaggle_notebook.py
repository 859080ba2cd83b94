"""What a Kaggle notebook runs: `export --kaggle` copies it as fastbird_submit.py. It needs no package."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
CODE = "fastbird.code"  # a zip, which Kaggle would unpack under its usual extension
REQUIREMENTS = "requirements.txt"
_SAMPLE = "sample_submission.csv"


class CannotScoreError(Exception):
    pass


def submit(inputs: str, minutes: float, out: str = "submission.csv") -> None:
    """Score the competition's test audio.

    While the notebook is being saved, any fault is an error, so that it costs no submission. In the hidden rerun,
    `out` is a valid submission whatever goes wrong once the data is found.
    """
    deadline = time.monotonic() + 60 * minutes
    is_rerun = bool(os.environ.get("KAGGLE_IS_COMPETITION_RERUN"))
    data = _competition_folder(Path(inputs))
    print(f"Scoring for {data}.")
    if is_rerun:
        shutil.copyfile(data / _SAMPLE, out)
    try:
        with tempfile.TemporaryDirectory() as work:
            shutil.copyfile(_score(data, Path(work), deadline, is_rerun), out)
        print(f"Wrote {out}.")
    except (CannotScoreError, OSError) as error:
        if not is_rerun:
            raise
        print(f"WARNING: nothing was scored; {out} is a copy of the sample. {error}")


def _score(data: Path, work: Path, deadline: float, is_rerun: bool) -> Path:
    # Beside the notebook's own packages, and in a process of its own, so that neither disturbs the other.
    libraries = work / "libraries"
    environment = os.environ | {"PYTHONPATH": str(libraries)}

    def succeeds(*arguments: object) -> bool:
        command = [sys.executable, *map(str, arguments)]
        seconds = 0.99 * (deadline - time.monotonic())
        try:
            done = subprocess.run(
                command, env=environment, timeout=seconds, capture_output=True, text=True, check=False
            )
        except subprocess.TimeoutExpired:
            raise CannotScoreError("Out of time. Raise `minutes`.") from None
        print(done.stdout + done.stderr, end="", flush=True)
        return done.returncode == 0

    offline = ["--no-index", "--find-links", BUNDLE, "--no-compile", "--no-warn-conflicts", "--target", libraries]
    if not succeeds("-m", "pip", "install", "--quiet", *offline, "--requirement", BUNDLE / REQUIREMENTS):
        raise CannotScoreError(
            f"The bundle's wheels do not install on Python {platform.python_version()}. "
            "Upload all of its files, or export it again with the newest fastbird."
        )
    shutil.unpack_archive(BUNDLE / CODE, libraries, "zip")
    if not succeeds(BUNDLE / "fastbird_submit.py"):
        if not is_rerun:
            raise CannotScoreError("The model does not give its reference scores here.")
        print("WARNING: the reference check failed on this CPU, so the scores may be wrong.")

    (work / "no-audio").mkdir()
    audio = _test_folder(data) or work / "no-audio"
    result = work / "submission.csv"
    as_submission = ["--format", "kaggle", "--sample", data / _SAMPLE, "--minutes", (deadline - time.monotonic()) / 60]
    if not succeeds("-m", "fastbird", "predict", audio, "--model", BUNDLE, "--out", result, *as_submission):
        raise CannotScoreError("`fastbird predict` failed.")
    return result


def _test_folder(data: Path) -> Path | None:
    return next((path for path in sorted(data.glob("test*")) if path.is_dir()), None)


def _competition_folder(inputs: Path) -> Path:
    """Of the folders with a sample submission, one with test audio, and then the one with most of the classes."""
    classes = set(json.loads((BUNDLE / "manifest.json").read_bytes())["classes"])
    found = [path.parent for depth in range(5) for path in sorted(inputs.glob("*/" * depth + _SAMPLE))]
    if not found:
        raise FileNotFoundError(f"There is no {_SAMPLE} under {inputs}. Add the competition's data to the notebook.")

    def fit(folder: Path) -> tuple[bool, int]:
        header = (folder / _SAMPLE).read_text("utf-8-sig").partition("\n")[0]
        # Samples before 2023 have no column for each class.
        listed = {*re.split('[,"]', header), *(path.name for path in folder.glob("train*audio/*"))}
        return _test_folder(folder) is not None, len(classes & listed)

    return max(found, key=fit)


def _check_reference() -> int:
    import numpy as np

    from fastbird.models.exported import Model

    reference = np.load(BUNDLE / "reference.npz")
    difference = np.abs(Model(BUNDLE).score(reference["windows"]) - reference["scores"]).max()
    print(f"Reference scores differ by {difference:.2g} on this CPU; {reference['tolerance']:g} is allowed.")
    return int(not difference <= reference["tolerance"])


if __name__ == "__main__":
    sys.exit(_check_reference())
