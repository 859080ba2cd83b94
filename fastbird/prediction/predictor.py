"""The predictor: recordings through any scorer, one recording's scores at a time."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from fastbird import host, limits
from fastbird.audio.reader import AudioFile
from fastbird.audio.windows import Window, centred, cut_windows
from fastbird.errors import FastbirdError, UnreadableAudioError, report_problem
from fastbird.files.folders import PathLike
from fastbird.labels.species_list import chosen_species
from fastbird.labels.taxonomy import merged
from fastbird.models.frames import Readings
from fastbird.models.scorer import Outputs, Scorer
from fastbird.prediction.decoding import from_processes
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
    silent: str | None = None  # as in the ledger


class _Row(NamedTuple):
    start: int
    end: int
    is_silent: bool


_Batch = tuple[tuple[list[_Row | Outcome], Readings], np.ndarray]


class Predictor:
    def __init__(
        self,
        scorer: Scorer,
        hop_seconds: float | None = None,
        keep: Sequence[str] = ("probabilities",),
        raw: bool = False,
        species: PathLike | Iterable[str] | None = None,
    ) -> None:
        """`keep` names the scorer's outputs that are wanted. If `raw`, its post-processing is left out.

        With `species`, only their probabilities are kept.
        """
        self.scorer = scorer
        self.classes = list(scorer.classes) if species is None else chosen_species(species, merged(scorer.classes))
        self._columns = np.flatnonzero(np.isin(scorer.classes, self.classes))
        self._keep = keep
        self._steps = () if raw else scorer.postprocess
        row_seconds = scorer.row_samples / scorer.sample_rate
        if hop_seconds is not None and not limits.SHORTEST_HOP <= hop_seconds <= row_seconds:
            raise FastbirdError(
                f"--hop must be from {limits.SHORTEST_HOP} to {row_seconds:g} seconds, the length of a row."
            )
        self.hop = round((hop_seconds or row_seconds) * scorer.sample_rate)
        # Embeddings and frames are those of a whole window, so for them each row needs its own.
        reach = scorer.reach_seconds if {"probabilities", "members"}.issuperset(keep) else 0
        self._rows_a_pass = 1 + 2 * (round(reach * scorer.sample_rate) // self.hop)

    def score_files(
        self, files: Mapping[str, Path], channel: int | None, strict: bool, done: int = 0
    ) -> Iterator[Scored]:
        """Audio files by name, with a progress bar that starts at `done`. Each file with a problem is named."""
        read = partial(
            AudioFile, sample_rate=self.scorer.sample_rate, channel=channel, lowest_rate=self.scorer.lowest_rate
        )
        recordings = [(name, partial(read, path)) for name, path in files.items()]
        processes = min(host.cores(), len(files)) if self.scorer.is_on_gpu else 1
        shares = [((name, audio()) for name, audio in recordings[first::processes]) for first in range(processes or 1)]
        with closing(self.run(*shares)) as results:
            for scored in tqdm(results, "predict", done + len(files), initial=done, unit="file", disable=None):
                if scored.outcome.problem:
                    report_problem(scored.outcome.file, scored.outcome.problem, strict)
                yield scored

    def run(self, *shares: Iterable[tuple[str, Iterable[np.ndarray]]]) -> Generator[Scored, None, None]:
        """Score recordings, each a name and blocks of samples. The blocks may say their `damage` once they are read.

        Decoding runs a little ahead, and a batch runs on across recordings. Several shares each get a process, and
        their recordings finish in any order.
        """
        if len(shares) > 1:
            most_samples = (self.scorer.batch_windows + self._rows_a_pass) * self.scorer.window_samples
            batches = from_processes([self._batches(share) for share in shares], most_samples)
        else:
            batches = host.prefetched(((0, batch) for batch in self._batches(*shares)), depth=2)
        unfinished: list[tuple[list[_Row], list[Outputs]]] = [([], []) for _ in shares]
        with closing(batches):
            for share, ((events, readings), windows) in batches:
                rows, parts = unfinished[share]
                outputs = self._outputs(windows, readings) if len(windows) else {}
                first = 0
                last = 0
                for event in [*events, None]:
                    if isinstance(event, _Row):
                        rows.append(event)
                        last += 1
                        continue
                    if last > first:
                        parts.append({name: values[first:last] for name, values in outputs.items()})
                        first = last
                    if event is not None:
                        yield self._finished(event, rows, parts)
                        rows.clear()
                        parts.clear()

    def _outputs(self, windows: np.ndarray, readings: Readings) -> Outputs:
        outputs = self.scorer.shared_outputs(windows, readings)
        if missing := [name for name in self._keep if name not in outputs]:
            raise FastbirdError(f"This model gives no {missing[0]}.")
        if len(self.classes) < len(self.scorer.classes):
            outputs = outputs | {"probabilities": outputs["probabilities"][:, self._columns]}
        return {name: outputs[name] for name in self._keep}

    def _finished(self, outcome: Outcome, rows: list[_Row], parts: list[Outputs]) -> Scored:
        times = np.array([row[:2] for row in rows], np.float64).reshape(-1, 2) / self.scorer.sample_rate
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in (self._keep if parts else ())}
        if "probabilities" in outputs and (broken := ~np.isfinite(outputs["probabilities"]).all(axis=1)).any():
            raise FastbirdError(
                f"The model's score for {outcome.file} at {times[broken.argmax(), 0]:g} s is not a number."
            )
        stride = max(1, round(self.scorer.row_samples / self.hop))
        for name in outputs.keys() & {"probabilities", "members"}:
            outputs[name] = postprocessed(outputs[name], self._steps, self.classes, stride)
        return Scored(outcome, times, outputs, _as_text(times[[row.is_silent for row in rows]]))

    def _batches(self, recordings: Iterable[tuple[str, Iterable[np.ndarray]]]) -> Iterator[_Batch]:
        """A batch holds whole passes, and a file's passes count from its start. So no score depends on its batch."""
        events: list[_Row | Outcome] = []
        passes: list[list[Window]] = []
        every = (event for recording in recordings for event in self._events(*recording))
        for _, alike in groupby(every, type):
            while some := list(islice(alike, self._rows_a_pass)):
                if rows := [event for event in some if isinstance(event, Window)]:
                    if sum(map(len, passes)) >= self.scorer.batch_windows:
                        yield self._batch(events, passes)
                        events = []
                        passes = []
                    passes.append(rows)
                events += [self._row(event) if isinstance(event, Window) else event for event in some]
        yield self._batch(events, passes)

    def _row(self, window: Window) -> _Row:
        own = centred(window.samples, self.scorer.row_samples)[: window.end - window.start]
        return _Row(window.start, window.end, bool(own[0] == own[-1] and own.min() == own.max()))

    def _batch(self, events: list[_Row | Outcome], passes: list[list[Window]]) -> _Batch:
        """The windows, and their rows' places in the middle window of their pass."""
        row = self.scorer.row_samples
        windows: list[int] = []
        spans = []
        for rows in passes:
            middle = (len(rows) - 1) // 2
            origin = rows[middle].start
            windows += [len(windows) + middle] * len(rows)
            # A short row is repeated across its own window.
            spans += [(0, row) if each is rows[middle] else (each.start - origin, each.end - origin) for each in rows]
        readings = Readings(np.array(windows), (np.array(spans) - row / 2) / self.scorer.sample_rate)
        return (events, readings), np.array([each.samples for rows in passes for each in rows], np.float32)

    def _events(self, name: str, audio: Iterable[np.ndarray]) -> Iterator[Window | Outcome]:
        rate = self.scorer.sample_rate
        row = self.scorer.row_samples
        scored = 0
        shortest = {"repeat": min(row, round(_SHORTEST_TAIL_SECONDS * rate)), "align": row, "pad": 0}[self.scorer.tail]
        try:
            for window in cut_windows(audio, row, self.hop, shortest, self.scorer.window_samples):
                scored = window.end
                if self.scorer.tail == "pad":
                    window.samples[window.end - window.start :] = 0
                yield window
            problem = getattr(audio, "damage", None)
        except UnreadableAudioError as error:
            problem = str(error)
        yield Outcome(name, "analysed" if not problem else "partial" if scored else "skipped", scored / rate, problem)


def _as_text(times: np.ndarray) -> str | None:
    """Rows [rows, 2] as the stretches that they cover."""
    if not len(times):
        return None
    apart = times[1:, 0] > times[:-1, 1]
    stretches = zip(times[np.r_[True, apart], 0].tolist(), times[np.r_[apart, True], 1].tolist(), strict=True)
    return " ".join(f"{round(start, 3):.10g}-{round(end, 3):.10g}" for start, end in stretches)
