"""BirdNET's results, in any form, as a scores table. It lists only confident detections, so all else scores 0."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError
from fastbird.files.scores import scores_frame
from fastbird.labels.knowledge import PRESENT
from fastbird.labels.reading import read_timed
from fastbird.labels.taxonomy import Names
from fastbird.labels.timed import TimedLabels, is_audacity

_USUAL_WINDOWS = 3.0, 5.0  # BirdNET's own, and Perch's
_FINEST_HOP = 1 / 30  # of a window; BirdNET allows an overlap of 2.9 s


def is_results(path: Path) -> bool:
    """A folder, or a table with a confidence where a scores table has its classes."""
    if path.is_dir():
        return True
    if not path.is_file():
        raise FastbirdError(f"{path} does not exist.")
    if path.suffix.lower() == ".parquet":
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        return is_parquet and "confidence" in map(str.lower, pl.scan_parquet(path, glob=False).collect_schema())
    with path.open("rb") as file:
        head = file.read(4096).decode("ascii", "ignore").replace("\0", "")
    return "confidence" in head.lower() or (path.suffix.lower() == ".txt" and is_audacity(head))


def read_results(path: Path, names: Names) -> TimedLabels:
    results = read_timed(path, names)
    detections = results.spans.filter(verdict=PRESENT)
    if not detections["confidence"].is_between(0, 1).fill_null(False).all():
        raise FastbirdError(f"{path} is not BirdNET's results: every row needs a Confidence from 0 to 1.")
    return results._replace(spans=detections)


def as_scores(detections: pl.DataFrame, seconds: Mapping[str, float], classes: Sequence[str]) -> pl.DataFrame:
    """A row for each of the detector's windows in the files of `seconds`, which gives their lengths."""
    window = _window_seconds(detections)
    hop = _hop_seconds(detections, window)
    last_ends = dict(detections.group_by("file").agg(pl.col("end").max()).iter_rows())
    rows: list[tuple[str, float, float]] = []
    rows_of = {}
    for file, given_length in seconds.items():
        length = max(given_length, last_ends.get(file, 0))
        starts = np.arange(0, max(length - window + hop - 1e-6, hop), hop).round(2).tolist()
        rows_of[file] = range(len(rows), len(rows) + len(starts))
        rows += [(file, start, min(round(start + window, 2), length) or window) for start in starts]

    values = np.zeros((len(rows), len(classes)), np.float32)
    numbers = {name: at for at, name in enumerate(classes)}
    for file, start, end, label, confidence in detections["file", "start", "end", "label", "confidence"].iter_rows():
        if file in rows_of and label in numbers:
            first = min(round(start / hop), len(rows_of[file]) - 1)
            merged = 1 + max(0, round((end - start - window) / hop))  # windows that were joined into this detection
            own = rows_of[file][first : first + merged]
            cells = values[own.start : own.stop, numbers[label]]
            np.maximum(cells, confidence, out=cells)
    return scores_frame(rows, values, classes)


def _window_seconds(detections: pl.DataFrame) -> float:
    """The shortest detection, allowing that a file's last may be cut short and that others may be merged."""
    lengths = (detections["end"] - detections["start"]).round(2)
    is_last = detections.select(pl.col("end") == pl.col("end").max().over("file")).to_series()
    whole = lengths.filter(~is_last).to_numpy()
    shortest = whole.min() if len(whole) else lengths.to_numpy().max(initial=0)
    if shortest in _USUAL_WINDOWS:
        return float(shortest)
    for usual in _USUAL_WINDOWS:
        if (detections["start"] % usual == 0).all() and not (whole % usual).any():
            return usual
    return float(shortest)


def _hop_seconds(detections: pl.DataFrame, window: float) -> float:
    hundredths = np.rint(detections["start"].unique().to_numpy() * 100).astype(np.int64)
    step = int(np.gcd.reduce(hundredths, initial=0))
    hop = (step if 0 < step < round(window * 100) else int(np.gcd(step, round(window * 100)))) / 100
    if not window or hop < window * _FINEST_HOP - 1e-9:
        raise FastbirdError(f"The results are not on a grid of {window:g} s windows. Do not edit their times.")
    return hop
