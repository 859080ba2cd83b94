"""The predictor: recordings through any scorer, one recording's scores at a time."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from fastbird import host, limits
from fastbird.audio.reader import AudioFile
from fastbird.audio.windows import Window, cut_windows
from fastbird.errors import FastbirdError, UnreadableAudioError, report_problem
from fastbird.models.scorer import Outputs, Scorer
from fastbird.prediction.postprocess import postprocessed

_SHORTEST_TAIL_SECONDS = 1.0


class Outcome(NamedTuple):
    file: str
    status: Literal["analysed", "partial", "skipped"]
    seconds: float  # that were scored
    problem: str | None


class Scored(NamedTuple):
    outcome: Outcome
    times: np.ndarray  # [rows, 2] start and end, in seconds
    outputs: Outputs  # empty for a skipped file


class Predictor:
    def __init__(
        self,
        scorer: Scorer,
        hop_seconds: float | None = None,
        keep: Sequence[str] = ("probabilities",),
        raw: bool = False,
    ) -> None:
        """`keep` names the scorer's outputs that are wanted. If `raw`, its post-processing is left out."""
        self.scorer = scorer
        self._keep = keep
        self._steps = () if raw else scorer.postprocess
        row_seconds = scorer.row_samples / scorer.sample_rate
        if hop_seconds is not None and not limits.SHORTEST_HOP <= hop_seconds <= row_seconds:
            raise FastbirdError(
                f"--hop must be from {limits.SHORTEST_HOP} to {row_seconds:g} seconds, the length of a row."
            )
        self.hop = round((hop_seconds or row_seconds) * scorer.sample_rate)

    def score_files(
        self, files: Mapping[str, Path], channel: int | None, strict: bool, done: int = 0
    ) -> Iterator[Scored]:
        """Audio files by name, with a progress bar that starts at `done`. Each file with a problem is named."""
        read = partial(
            AudioFile, sample_rate=self.scorer.sample_rate, channel=channel, lowest_rate=self.scorer.lowest_rate
        )
        recordings = ((name, read(path)) for name, path in files.items())
        with closing(self.run(recordings)) as results:
            for scored in tqdm(results, "predict", done + len(files), initial=done, unit="file", disable=None):
                if scored.outcome.problem:
                    report_problem(scored.outcome.file, scored.outcome.problem, strict)
                yield scored

    def run(self, recordings: Iterable[tuple[str, Iterable[np.ndarray]]]) -> Generator[Scored, None, None]:
        """Score recordings, each a name and blocks of samples. The blocks may say their `damage` once they are read.

        Decoding runs a little ahead, and a batch runs on across recordings.
        """
        times: list[tuple[int, int]] = []
        parts: list[Outputs] = []
        with closing(host.prefetched(self._batches(recordings), depth=2)) as batches:
            for events, windows in batches:
                outputs = self._outputs(windows)
                first = 0
                last = 0
                for event in [*events, None]:
                    if isinstance(event, Window):
                        times.append((event.start, event.end))
                        last += 1
                        continue
                    if last > first:
                        parts.append({name: values[first:last] for name, values in outputs.items()})
                        first = last
                    if event is not None:
                        yield self._finished(event, times, parts)
                        times = []
                        parts = []

    def _outputs(self, windows: np.ndarray | None) -> Outputs:
        if windows is None:
            return {}
        outputs = self.scorer.outputs(windows)
        if missing := [name for name in self._keep if name not in outputs]:
            raise FastbirdError(f"This model gives no {missing[0]}.")
        return {name: outputs[name] for name in self._keep}

    def _finished(self, outcome: Outcome, samples: list[tuple[int, int]], parts: list[Outputs]) -> Scored:
        times = np.array(samples, np.float64).reshape(-1, 2) / self.scorer.sample_rate
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in (self._keep if parts else ())}
        if "probabilities" in outputs and (broken := ~np.isfinite(outputs["probabilities"]).all(axis=1)).any():
            raise FastbirdError(
                f"The model's score for {outcome.file} at {times[broken.argmax(), 0]:g} s is not a number."
            )
        stride = max(1, round(self.scorer.row_samples / self.hop))
        for name in outputs.keys() & {"probabilities", "members"}:
            outputs[name] = postprocessed(outputs[name], self._steps, self.scorer.classes, stride)
        return Scored(outcome, times, outputs)

    def _batches(
        self, recordings: Iterable[tuple[str, Iterable[np.ndarray]]]
    ) -> Iterator[tuple[list[Window | Outcome], np.ndarray | None]]:
        events: list[Window | Outcome] = []
        windows: list[np.ndarray] = []
        for event in (event for recording in recordings for event in self._events(*recording)):
            if isinstance(event, Window):
                if len(windows) == self.scorer.batch_windows:
                    yield events, np.stack(windows)
                    events = []
                    windows = []
                windows.append(event.samples)
            events.append(event)
        yield events, np.stack(windows) if windows else None

    def _events(self, name: str, audio: Iterable[np.ndarray]) -> Iterator[Window | Outcome]:
        rate = self.scorer.sample_rate
        row = self.scorer.row_samples
        scored = 0
        shortest = min(row, round(_SHORTEST_TAIL_SECONDS * rate))
        try:
            for window in cut_windows(audio, row, self.hop, shortest, self.scorer.window_samples):
                scored = window.end
                yield window
            problem = getattr(audio, "damage", None)
        except UnreadableAudioError as error:
            problem = str(error)
        yield Outcome(name, "analysed" if not problem else "partial" if scored else "skipped", scored / rate, problem)
