"""An exported model: a folder that describes itself, and the scorer that runs it."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from fastbird import host
from fastbird.errors import FastbirdError
from fastbird.folders import Manifest, PathLike, Record, StoredFile
from fastbird.inference.spectrogram import MelPower


class Spectrogram(Record):
    arrays: StoredFile  # an .npz of `window` and `filters`
    hop: PositiveInt


class Member(Record):
    """A graph from mel power [1, mels, frames] to probabilities [1, classes]."""

    graph: StoredFile
    weights: StoredFile
    spectrogram: Spectrogram
    share: NonNegativeFloat  # of the blend
    run_sha256: str  # of the run's weights
    recipe: dict[str, Any]  # for people to read


class ModelManifest(Manifest):
    command = "fastbird export"

    kind: Literal["model"] = "model"
    format_version: int = 1
    classes: list[str]
    sample_rate: Annotated[int, Field(ge=8_000, le=500_000)]
    window_samples: Annotated[int, Field(gt=0, le=30_000_000)]
    members: Annotated[list[Member], Field(min_length=1)]
    versions: dict[str, str]
    checks: dict[str, float] = Field(default_factory=dict)


class Model:
    """Scores windows on all cores. Each window is scored alone, so no score depends on its neighbours."""

    def __init__(self, path: PathLike, manifest: ModelManifest | None = None) -> None:
        self.path = Path(path)
        self.manifest = manifest or ModelManifest.read(self.path)
        self.classes = self.manifest.classes
        self.sample_rate, self.window_samples = self.manifest.sample_rate, self.manifest.window_samples
        self._threads = ThreadPoolExecutor(host.cores(), thread_name_prefix="fastbird-score")
        self._local = threading.local()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r})"

    def score(self, windows: np.ndarray) -> np.ndarray:
        """[B, window_samples] at `sample_rate` to probabilities [B, classes]."""
        if windows.ndim != 2 or windows.shape[1] != self.window_samples:
            raise FastbirdError(
                f"Windows must have the shape [B, {self.window_samples}], not {list(windows.shape)}."
            )
        self._graphs, self._mels  # noqa: B018 (loaded once, before the threads need them)
        scored = list(self._threads.map(self._score_one, windows.astype(np.float32, copy=False)))
        return np.array(scored, np.float32).reshape(len(windows), len(self.classes))

    def summary(self) -> dict[str, Any]:
        return {"path": str(self.path), "classes": len(self.classes)} | self.manifest.checks

    def _score_one(self, window: np.ndarray) -> np.ndarray:
        if not hasattr(self._local, "requests"):
            self._local.requests = [graph.create_infer_request() for graph in self._graphs]
        powers = {spectrogram: mel(window) for spectrogram, mel in self._mels.items()}
        blend = np.zeros(len(self.classes))
        for member, request in zip(self.manifest.members, self._local.requests, strict=True):
            blend += member.share * request.infer(powers[member.spectrogram], share_inputs=True)[0][0]
        return blend.clip(0, 1)

    @cached_property
    def _graphs(self) -> list[Any]:
        from fastbird.inference.runtime import compile_graph

        members = self.manifest.members
        return [
            compile_graph(m.graph.read(self.path), m.weights.read(self.path), host.cores()) for m in members
        ]

    @cached_property
    def _mels(self) -> dict[Spectrogram, MelPower]:
        """Each distinct spectrogram once, however many members share it."""
        mels = {}
        for spectrogram in {member.spectrogram for member in self.manifest.members}:
            arrays = np.load(io.BytesIO(spectrogram.arrays.read(self.path)))
            mels[spectrogram] = MelPower(arrays["window"], arrays["filters"], spectrogram.hop)
        return mels
