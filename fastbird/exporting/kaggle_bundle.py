"""What a model folder needs to be a Kaggle dataset that scores offline: wheels, code and a notebook."""

import hashlib
import io
import json
import logging
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np

import fastbird
from fastbird.errors import FastbirdError
from fastbird.exporting.kaggle_notebook import CODE, REQUIREMENTS
from fastbird.files.folders import write_bytes
from fastbird.models.exported import Model

log = logging.getLogger(__name__)

# All that `predict` imports with an exported model. pip adds what these depend on.
PACKAGES = (
    "av", "charset-normalizer", "click", "filelock", "joblib", "numpy", "openvino", "openvino-telemetry", "polars",
    "pydantic", "scipy", "soxr", "tqdm",
)  # fmt: skip
_PYTHONS = ("3.12", "3.13")
_PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)))
_TOLERANCES = {"f32": 1e-3, "int8": 0.05}  # INT8 kernels round differently on different CPUs

NOTEBOOK_CODE = """\
import glob, runpy

INPUT = "/kaggle/input"
found = (path for depth in range(1, 7) for path in glob.glob(INPUT + "/*" * depth + "/fastbird_submit.py"))
runpy.run_path(next(found))["submit"](INPUT, minutes=90)  # the competition's time limit
"""


def write_bundle(model: Model) -> None:
    """It has no subfolders, since Kaggle's upload tool skips them."""
    folder = model.path
    pinned = [f"{name}=={metadata.version(name)}" for name in PACKAGES]
    write_bytes(folder / REQUIREMENTS, "\n".join(pinned).encode())
    download_wheels(folder)
    write_bytes(folder / CODE, _zipped_code())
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
    """Download the folder's requirements, built for each Python that Kaggle may have."""
    log.info("Downloading wheels for Python %s on Linux", " and ".join(_PYTHONS))
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        f"--dest={folder}",
        "-r",
        str(folder / REQUIREMENTS),
    ]
    for version in _PYTHONS:
        target = [f"--python-version={version}", "--only-binary=:all:", *(f"--platform={name}" for name in _PLATFORMS)]
        done = subprocess.run([*download, *target], capture_output=True, text=True, check=False)
        if done.returncode:
            lines = done.stderr.splitlines()
            errors = [line for line in lines if line.startswith("ERROR")] or lines
            raise FastbirdError(f"--kaggle needs pip and a package index, to download wheels. {errors[-1]}")


def code_checksum() -> str:
    return hashlib.sha256(_zipped_code()).hexdigest()


def _zipped_code() -> bytes:
    package = Path(fastbird.__file__).parent
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in sorted(package.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.writestr(zipfile.ZipInfo(path.relative_to(package.parent).as_posix()), path.read_bytes())
    return content.getvalue()


def _reference_windows(model: Model) -> np.ndarray:
    """Windows to check the scores on: sweeps in noise, so that nobody's recordings are uploaded."""
    progress = np.linspace(0, 1, model.window_samples)
    pitches = np.array([[0.02], [0.1], [0.2]]) * (1.2 + np.sin(40 * progress))  # in cycles a sample
    noise = np.random.default_rng(0).standard_normal(pitches.shape)
    return (0.1 * np.sin(2 * np.pi * pitches.cumsum(axis=1)) + 0.01 * noise).astype(np.float32)
