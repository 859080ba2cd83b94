"""What a model folder needs to be a Kaggle dataset that scores offline: wheels, code and a notebook."""

import io
import json
import logging
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np

import fastbird
from fastbird.errors import FastbirdError
from fastbird.files.folders import write_bytes
from fastbird.models.exported import Model

log = logging.getLogger(__name__)

# All that `predict` imports with an exported model. pip adds what these depend on.
PACKAGES = (
    "av", "charset-normalizer", "click", "filelock", "joblib", "numpy", "openvino", "openvino-telemetry", "polars",
    "pydantic", "scipy", "soxr", "tqdm",
)  # fmt: skip
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)))
_TOLERANCES = {"f32": 1e-3, "int8": 0.05}  # INT8 kernels round differently on different CPUs

NOTEBOOK_CODE = """\
import glob, runpy

INPUT = "/kaggle/input"
found = (path for depth in range(1, 7) for path in glob.glob(INPUT + "/*" * depth + "/fastbird_submit.py"))
runpy.run_path(next(found))["submit"](INPUT, minutes=90)  # the competition's time limit
"""


def write_bundle(model: Model) -> None:
    folder = model.path
    package = Path(fastbird.__file__).parent
    for stale in ("wheels", "code"):
        shutil.rmtree(folder / stale, ignore_errors=True)
    download_wheels(folder / "wheels")
    shutil.copytree(package, folder / "code" / "fastbird", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copyfile(Path(__file__).with_name("kaggle_notebook.py"), folder / "fastbird_submit.py")

    windows = _reference_windows(model)
    reference = io.BytesIO()
    np.savez(reference, windows=windows, scores=model.score(windows), tolerance=_TOLERANCES[model.manifest.precision])
    write_bytes(folder / "reference.npz", reference.getvalue())
    cell: dict[str, object] = {
        "cell_type": "code",
        "id": "submit",
        "metadata": {},
        "execution_count": None,
        "outputs": [],
        "source": NOTEBOOK_CODE,
    }
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}, "cells": [cell]}
    write_bytes(folder / "notebook.ipynb", json.dumps(notebook, indent=1).encode())


def download_wheels(folder: Path) -> None:
    """Download the packages in the versions that are installed here, built for Kaggle's Python."""
    log.info("Downloading wheels for Python 3.12 on Linux")
    target = ["--python-version=3.12", "--only-binary=:all:", *(f"--platform={name}" for name in _PLATFORMS)]
    pinned = [f"{name}=={metadata.version(name)}" for name in PACKAGES]
    command = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={folder}", *target, *pinned]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")] or done.stderr.splitlines()
        raise FastbirdError(f"--kaggle needs pip and a package index, to download wheels. {errors[-1]}")


def _reference_windows(model: Model) -> np.ndarray:
    """Windows to check the scores on: sweeps in noise, so that nobody's recordings are uploaded."""
    progress = np.linspace(0, 1, model.window_samples)
    pitches = np.array([[0.02], [0.1], [0.2]]) * (1.2 + np.sin(40 * progress))  # in cycles a sample
    noise = np.random.default_rng(0).standard_normal(pitches.shape)
    return (0.1 * np.sin(2 * np.pi * pitches.cumsum(axis=1)) + 0.01 * noise).astype(np.float32)
