"""An exported model: a folder that describes itself, and the scorer that runs it."""

import hashlib
import io
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import scipy.fft
import scipy.sparse
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, NonNegativeFloat, PositiveInt

from fastbird import host, limits
from fastbird.audio.windows import centred
from fastbird.files.folders import Manifest, PathLike, Record, StoredFile
from fastbird.files.learnt import parse_learnt
from fastbird.models.scorer import Outputs, Scorer
from fastbird.recipe.networks import FrontendSpec
from fastbird.recipe.postprocessing import PostprocessSpec
from fastbird.shards.provenance import completed

Blend = Literal["mean", "rank"]
SampleRate = Annotated[int, Field(ge=limits.SAMPLE_RATES[0], le=limits.SAMPLE_RATES[1])]
Samples = Annotated[int, Field(gt=0, le=limits.WINDOW_SAMPLES)]
_WINDOWS_A_TURN = 8  # that one member scores in a row, while its weights are in the cache


class Spectrogram(Record):
    arrays: StoredFile  # an .npz of `window` and `filters`
    hop: PositiveInt
    sample_rate: SampleRate
    window_samples: Samples


class Member(Record):
    """A graph from mel power [1, mels, frames] to probabilities [1, classes] and an embedding [1, width]."""

    graph: StoredFile
    weights: StoredFile
    spectrogram: Spectrogram
    shifts: Annotated[list[int], Field(min_length=1, max_length=8)]  # in samples; their scores are averaged
    share: NonNegativeFloat  # of the blend
    run_sha256: str  # of the run's weights
    recipe: dict[str, Any]  # for people to read


class ModelManifest(Manifest):
    command = "fastbird export"

    kind: Literal["model"] = "model"
    format_version: int = 2
    classes: list[str]
    sample_rate: SampleRate  # the members' highest
    window_samples: Samples  # the members' longest
    members: Annotated[list[Member], Field(min_length=1)]
    postprocess: tuple[PostprocessSpec, ...]
    submission_blend: Blend
    precision: Literal["f32", "int8"]
    learnt: StoredFile
    request: str  # a checksum of what `export` was asked for
    versions: dict[str, str]
    lowest_rate: int | None = None  # since format 2
    checks: dict[str, float] = Field(default_factory=dict)


class MelPower:
    """Applies the stored window and filter bank. SciPy does so several times as fast as OpenVINO."""

    def __init__(self, window: np.ndarray, filters: np.ndarray, hop: int) -> None:
        """`window` is [n_fft], and `filters` is [mels, n_fft / 2 + 1]."""
        self._window = window
        self._filters = scipy.sparse.csr_array(filters)
        self._hop = hop

    def __call__(self, samples: np.ndarray) -> np.ndarray:  # [samples] to [1, mels, frames]
        padded = np.pad(samples, len(self._window) // 2, mode="reflect")
        frames = sliding_window_view(padded, len(self._window))[:: self._hop] * self._window
        parts = scipy.fft.rfft(frames, overwrite_x=True).view(np.float32)  # real and imaginary, in turn
        np.square(parts, out=parts)
        return (self._filters @ (parts[:, 0::2] + parts[:, 1::2]).T)[None]


class Model(Scorer):
    """Scores windows on all cores. Each window is scored alone, so no score depends on its batch."""

    def __init__(self, path: PathLike, manifest: ModelManifest | None = None) -> None:
        self.path = Path(path)
        self.manifest = manifest or ModelManifest.read(self.path)
        self.classes = self.manifest.classes
        self.postprocess = self.manifest.postprocess
        self.sample_rate = self.manifest.sample_rate
        self.window_samples = self.manifest.window_samples
        self.identity = hashlib.sha256(self.manifest.model_dump_json().encode()).hexdigest()
        frontends = (member.recipe.get("frontend", {}) for member in self.manifest.members)
        self.lowest_rate = self.manifest.lowest_rate or max(
            FrontendSpec.model_validate(frontend, strict=False).lowest_rate() for frontend in frontends
        )
        self.shares = np.array([member.share for member in self.manifest.members])
        self.batch_windows = _WINDOWS_A_TURN * host.cores()  # larger ones cost page faults
        self._threads = ThreadPoolExecutor(host.cores(), thread_name_prefix="fastbird-score")
        self._local = threading.local()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r})"

    @cached_property
    def learnt(self) -> frozenset[str]:  # type: ignore[override]
        return completed(parse_learnt(self.manifest.learnt.read(self.path)))

    def load(self) -> None:
        """Compile the members now, rather than on first use."""
        self._graphs, self._mels  # noqa: B018

    def outputs(self, windows: np.ndarray, only: Sequence[int] | None = None) -> Outputs:
        """The blend, each member's scores and the embeddings. Members that are not in `only` score NaN."""
        self.load()
        used = list(range(len(self.shares)) if only is None else only)
        by_member = np.full((len(windows), len(self.shares), len(self.classes)), np.nan, np.float32)
        turns = host.cores() * math.ceil(len(windows) / self.batch_windows)
        parts = np.array_split(windows, min(turns, len(windows)))
        scores, embeddings = zip(*self._threads.map(partial(self._score_some, used), parts), strict=True)
        by_member[:, used] = np.concatenate(scores)
        blend = np.average(by_member[:, used], axis=1, weights=self.shares[used]).clip(0, 1).astype(np.float32)
        return {"probabilities": blend, "members": by_member, "embeddings": np.concatenate(embeddings)}

    def summary(self) -> dict[str, Any]:
        shares = {str(number + 1): share for number, share in enumerate(self.shares.tolist())}
        facts = {"path": str(self.path), "classes": len(self.classes), "precision": self.manifest.precision}
        return facts | {"shares": shares if len(shares) > 1 else None} | self.manifest.checks

    def input_for(self, window: np.ndarray, spectrogram: Spectrogram) -> np.ndarray:
        """A window, resampled and cut to what a member's front end takes."""
        if spectrogram.sample_rate != self.sample_rate:
            window = soxr.resample(window, self.sample_rate, spectrogram.sample_rate)
        return centred(window, spectrogram.window_samples)

    def power(self, window: np.ndarray, spectrogram: Spectrogram, shift: int = 0) -> np.ndarray:
        samples = self.input_for(window, spectrogram)
        return self._mels[spectrogram](np.roll(samples, shift) if shift else samples)

    def _score_some(self, used: Sequence[int], windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities [windows, members, classes], and the members' embeddings end to end."""
        if not hasattr(self._local, "requests"):
            self._local.requests = [graph.create_infer_request() for graph in self._graphs]
        members = [self.manifest.members[number] for number in used]
        wanted = {(member.spectrogram, shift) for member in members for shift in member.shifts}
        powers = {key: [self.power(window, *key) for window in windows] for key in wanted}  # shared by members
        scores = []
        embeddings = []
        for number, member in zip(used, members, strict=True):
            infer = partial(self._local.requests[number].infer, share_inputs=True)
            copies = [[infer(power) for power in powers[member.spectrogram, shift]] for shift in member.shifts]
            scores.append(np.mean([[found[0][0] for found in copy] for copy in copies], axis=0))
            embeddings.append(np.mean([[found[1][0] for found in copy] for copy in copies], axis=0))
        return np.stack(scores, axis=1), np.concatenate(embeddings, axis=1)

    @cached_property
    def _graphs(self) -> list[Any]:
        from fastbird.models.runtime import compile_graph, read_graph

        files = [(member.graph.read(self.path), member.weights.read(self.path)) for member in self.manifest.members]
        return [compile_graph(read_graph(xml, weights), host.cores()) for xml, weights in files]

    @cached_property
    def _mels(self) -> dict[Spectrogram, MelPower]:
        mels = {}
        for spectrogram in {member.spectrogram for member in self.manifest.members}:
            arrays = np.load(io.BytesIO(spectrogram.arrays.read(self.path)))
            mels[spectrogram] = MelPower(arrays["window"], arrays["filters"], spectrogram.hop)
        return mels
