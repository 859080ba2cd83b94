"""The predictor: audio files through any scorer, as a stream of scores."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
import polars as pl

from fastbird import host
from fastbird.audio import AudioFile
from fastbird.errors import FastbirdError, UnreadableAudioError
from fastbird.scores import scores_frame
from fastbird.windows import cut_windows

_BATCH_WINDOWS = 64
_SHORTEST_TAIL_SECONDS = 1.0

Row = tuple[str, float, float]  # file, start, end


class Scorer(Protocol):
    classes: list[str]
    sample_rate: int
    window_samples: int

    def score(self, windows: np.ndarray) -> np.ndarray:
        """[B, window_samples] float32 to probabilities [B, classes]."""


class Outcome(NamedTuple):
    file: str
    status: Literal["analysed", "partial", "skipped"]
    seconds: float  # that were scored
    problem: str | None


class Predictor:
    def __init__(self, scorer: Scorer, hop_seconds: float | None = None, channel: int | None = None) -> None:
        self.scorer, self.channel = scorer, channel
        row_seconds = scorer.window_samples / scorer.sample_rate
        if hop_seconds is not None and not 0.01 <= hop_seconds <= row_seconds:
            raise FastbirdError(f"--hop must be from 0.01 to {row_seconds:g} seconds, the length of a row.")
        if channel is not None and channel < 1:
            raise FastbirdError("--channel counts from 1, the left channel.")
        self.hop = round((hop_seconds or row_seconds) * scorer.sample_rate)

    def scores(self, files: Mapping[str, Path], report: Callable[[Outcome], None]) -> Iterator[pl.DataFrame]:
        """Parts of a scores table. Decoding runs a little ahead; `report` hears of each file as it ends."""
        with closing(host.prefetched(self._batches(files, report), depth=2)) as batches:
            for rows, windows in batches:
                yield scores_frame(rows, self.scorer.score(windows), self.scorer.classes)

    def _batches(
        self, files: Mapping[str, Path], report: Callable[[Outcome], None]
    ) -> Iterator[tuple[list[Row], np.ndarray]]:
        windows = (window for name, path in files.items() for window in self._windows(name, path, report))
        while batch := list(islice(windows, _BATCH_WINDOWS)):
            yield [row for row, _ in batch], np.stack([samples for _, samples in batch])

    def _windows(
        self, name: str, path: Path, report: Callable[[Outcome], None]
    ) -> Iterator[tuple[Row, np.ndarray]]:
        rate, length = self.scorer.sample_rate, self.scorer.window_samples
        audio, scored = AudioFile(path, rate, self.channel), 0
        try:
            for window in cut_windows(
                audio, length, self.hop, min(length, round(_SHORTEST_TAIL_SECONDS * rate))
            ):
                scored = window.end
                yield (name, window.start / rate, window.end / rate), window.samples
            problem = audio.damage
        except UnreadableAudioError as error:
            problem = str(error)
        report(
            Outcome(
                name,
                "analysed" if not problem else "partial" if scored else "skipped",
                scored / rate,
                problem,
            )
        )
