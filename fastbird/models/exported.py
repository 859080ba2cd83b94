"""An exported model: a folder that describes itself, and the scorer that runs it."""

import hashlib
import io
import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import soxr
from pydantic import Field, NonNegativeFloat, PositiveInt

from fastbird import host
from fastbird.audio.windows import centred, covering
from fastbird.files.folders import Manifest, PathLike, Record, StoredFile
from fastbird.files.learnt import parse_learnt
from fastbird.models.embedder_record import EmbedderSource, SampleRate, Samples
from fastbird.models.frames import Readings, reach_of, row_probabilities
from fastbird.models.mel import MelPower
from fastbird.models.scorer import ROW_SECONDS, Outputs, Scorer
from fastbird.recipe.networks import FrontendSpec
from fastbird.recipe.postprocessing import PostprocessSpec
from fastbird.shards.provenance import completed

Blend = Literal["mean", "rank"]
_WINDOWS_A_TURN = 8  # that one member scores in a row, while its weights are in the cache


class Spectrogram(Record):
    """How a window becomes a member's input: its mel power, or for a probe the waveform at its embedder's rate."""

    arrays: StoredFile | None = None  # an .npz of `window` and `filters`
    hop: PositiveInt = 1
    embedder: EmbedderSource | None = None
    sample_rate: SampleRate
    window_samples: Samples

    @property
    def seconds(self) -> float:
        return self.window_samples / self.sample_rate


class Member(Record):
    """A graph from [1, mels, frames] or [1, samples] to probabilities [1, classes] and an embedding [1, width]."""

    graph: StoredFile
    weights: StoredFile
    spectrogram: Spectrogram
    shifts: Annotated[list[int], Field(min_length=1, max_length=8)]  # in samples; their scores are averaged
    reads_frames: bool = False  # a third output has the frames' logits and attention [1, 2, frames, classes]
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


class Model(Scorer):
    """Scores windows on all cores. Each pass takes one window, so no score depends on its batch."""

    def __init__(self, path: PathLike, manifest: ModelManifest | None = None) -> None:
        self.path = Path(path)
        self.manifest = manifest or ModelManifest.read(self.path)
        self.classes = self.manifest.classes
        self.postprocess = self.manifest.postprocess
        self.sample_rate = self.manifest.sample_rate
        self.window_samples = self.manifest.window_samples
        self.identity = hashlib.sha256(self.manifest.model_dump_json().encode()).hexdigest()
        self.name = self.path.resolve().name
        stored = (member.recipe.get("frontend", {}) for member in self.manifest.members)
        frontends = [FrontendSpec.model_validate(frontend, strict=False) for frontend in stored]
        self.lowest_rate = self.manifest.lowest_rate or max(each.lowest_rate() for each in frontends)
        self.band = min(each.f_min for each in frontends), max(each.top_hz for each in frontends)
        self.shares = np.array([member.share for member in self.manifest.members])
        framed = [member.spectrogram.seconds for member in self.manifest.members if member.reads_frames]
        self.reach_seconds = reach_of(min(framed, default=0), ROW_SECONDS)
        self.batch_windows = _WINDOWS_A_TURN * host.cores()  # larger ones cost page faults
        embedders = [member.spectrogram.embedder for member in self.manifest.members]
        self.notices = sorted({source.notice for source in embedders if source})
        self.tail = "align" if all(embedders) else "repeat"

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
        return self.shared_outputs(windows, Readings.own(len(windows), ROW_SECONDS), only)

    def shared_outputs(self, windows: np.ndarray, readings: Readings, only: Sequence[int] | None = None) -> Outputs:
        from fastbird.models.runtime import on_all_cores

        self.load()
        used = list(range(len(self.shares)) if only is None else only)
        by_member = np.full((len(windows), len(self.shares), len(self.classes)), np.nan, np.float32)
        turns = host.cores() * math.ceil(len(windows) / self.batch_windows)
        # A turn takes whole passes, each with the rows that are read from it.
        firsts = np.searchsorted(readings.window, readings.passes)
        edges = [part[0] for part in np.array_split(firsts, min(turns, len(firsts)))]
        parts = [
            (windows[first:end], Readings(readings.window[first:end] - first, readings.span[first:end]))
            for first, end in pairwise([*edges, len(windows)])
        ]
        scores, embeddings = zip(*on_all_cores(lambda part: self._score_some(used, *part), parts), strict=True)
        by_member[:, used] = np.concatenate(scores)
        blend = np.average(by_member[:, used], axis=1, weights=self.shares[used]).clip(0, 1).astype(np.float32)
        return {"probabilities": blend, "members": by_member, "embeddings": np.concatenate(embeddings)}

    def summary(self) -> dict[str, Any]:
        shares = {str(number + 1): share for number, share in enumerate(self.shares.tolist())}
        facts = {"path": str(self.path), "classes": len(self.classes), "precision": self.manifest.precision}
        return (
            facts
            | {"shares": shares if len(shares) > 1 else None, "notice": "; ".join(self.notices) or None}
            | self.manifest.checks
        )

    def in_rows_of_a_submission(self) -> "Model":
        """This model, with rows of 5 s even if its window is shorter."""
        if self.window_samples >= (row := ROW_SECONDS * self.sample_rate):
            return self
        return Model(self.path, self.manifest.model_copy(update={"window_samples": row}))

    def inputs_for(self, window: np.ndarray, spectrogram: Spectrogram) -> np.ndarray:
        """A window, resampled and cut to what a member takes: [1, samples], or more if it takes less than a row."""
        if spectrogram.sample_rate != self.sample_rate:
            window = soxr.resample(window, self.sample_rate, spectrogram.sample_rate)
        row = round(self.row_samples * spectrogram.sample_rate / self.sample_rate)
        length = spectrogram.window_samples
        return covering(centred(window, row if row > length + 1 else length), length)

    def graph_inputs(self, window: np.ndarray, spectrogram: Spectrogram, shift: int = 0) -> list[np.ndarray]:
        mel = self._mels[spectrogram]
        return [mel(np.roll(samples, shift) if shift else samples) for samples in self.inputs_for(window, spectrogram)]

    def _score_some(self, used: Sequence[int], windows: np.ndarray, readings: Readings) -> tuple[np.ndarray, ...]:
        """Probabilities [windows, members, classes], and the members' embeddings end to end."""
        inputs = cache(lambda at, *how: self.graph_inputs(windows[at], *how))  # shared by members

        def one_copy(number: int, shift: int) -> tuple[np.ndarray, np.ndarray]:
            member = self.manifest.members[number]
            infer = self._graphs[number].infer
            wanted = readings.passes if member.reads_frames else range(len(windows))
            ready = [inputs(at, member.spectrogram, shift) for at in wanted]
            found = [[infer(each) for each in of_window] for of_window in ready]
            # Each is [windows, inputs, ...].
            probabilities, embeddings, *frames = (
                np.array([[each[output] for each in of_window] for of_window in found])[:, :, 0]
                for output in range(2 + member.reads_frames)
            )
            if not member.reads_frames:
                return probabilities.max(axis=1), embeddings.mean(axis=1)
            pooled = row_probabilities(frames[0][:, 0], member.spectrogram.seconds, readings)
            return pooled, readings.by_row(embeddings[:, 0])

        scores = []
        embeddings = []
        for number in used:
            copies = [one_copy(number, shift) for shift in self.manifest.members[number].shifts]
            scores.append(np.mean([copy[0] for copy in copies], axis=0))
            embeddings.append(np.mean([copy[1] for copy in copies], axis=0))
        return np.stack(scores, axis=1), np.concatenate(embeddings, axis=1)

    @cached_property
    def _graphs(self) -> list[Any]:
        from fastbird.models.runtime import Streams, read_graph

        files = [(member.graph.read(self.path), member.weights.read(self.path)) for member in self.manifest.members]
        return [Streams(read_graph(xml, weights)) for xml, weights in files]

    @cached_property
    def _mels(self) -> dict[Spectrogram, Callable[[np.ndarray], np.ndarray]]:
        mels: dict[Spectrogram, Callable[[np.ndarray], np.ndarray]] = {}
        for spectrogram in {member.spectrogram for member in self.manifest.members}:
            if spectrogram.embedder:
                mels[spectrogram] = partial(spectrogram.embedder.input_for, sample_rate=spectrogram.sample_rate)
            elif spectrogram.arrays:
                arrays = np.load(io.BytesIO(spectrogram.arrays.read(self.path)))
                mels[spectrogram] = MelPower(arrays["window"], arrays["filters"], spectrogram.hop)
        return mels
