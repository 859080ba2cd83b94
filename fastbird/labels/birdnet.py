"""BirdNET's results as a scores table. It lists only confident detections, so all else scores 0."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError
from fastbird.files.scores import scores_frame
from fastbird.labels.taxonomy import Names
from fastbird.labels.timed import TimedLabels, read_timed

_WINDOW_SECONDS = 3.0


def is_results(path: Path) -> bool:
    """A folder, or a table with a confidence where a scores table has its classes."""
    if path.is_dir():
        return True
    if not path.is_file():
        raise FastbirdError(f"{path} does not exist.")
    with path.open("rb") as file:
        head = file.read(4096).replace(b"\0", b"").lower()
    return b"confidence" in head and b"(s)" in head


def read_results(path: Path, names: Names) -> TimedLabels:
    results = read_timed(path, names)
    detections = results.spans.drop_nulls("label")
    if not detections["confidence"].is_between(0, 1).fill_null(False).all():
        raise FastbirdError(f"{path} is not BirdNET's results: every row needs a Confidence from 0 to 1.")
    return results._replace(spans=detections)


def as_scores(detections: pl.DataFrame, seconds: Mapping[str, float], classes: Sequence[str]) -> pl.DataFrame:
    """A row for each of BirdNET's windows in the files of `seconds`, which gives their lengths."""
    starts = detections["start"].unique().to_numpy()
    hop = float(np.gcd.reduce(np.rint(starts * 100).astype(np.int64), initial=0)) / 100
    hop = hop if 0 < hop < _WINDOW_SECONDS else float(np.gcd(round(hop * 100), round(_WINDOW_SECONDS * 100))) / 100
    if hop < 0.1:
        raise FastbirdError("The results are not on BirdNET's grid of 3 s windows. Do not merge detections.")
    heard_until = dict(detections.group_by("file").agg(pl.col("end").max()).iter_rows())
    rows: list[tuple[str, float, float]] = []
    first_row = {}
    for file, length in seconds.items():
        length = max(length, heard_until.get(file, 0))
        first_row[file] = len(rows)
        grid = np.arange(0, max(length - _WINDOW_SECONDS + hop - 1e-6, hop), hop).round(2)
        rows += [(file, start, min(start + _WINDOW_SECONDS, length)) for start in grid.tolist()]
    values = np.zeros((len(rows), len(classes)), np.float32)
    numbers = {name: at for at, name in enumerate(classes)}
    ends = dict(zip(first_row, [*list(first_row.values())[1:], len(rows)], strict=True))
    for file, start, end, label, confidence in detections.drop("group").iter_rows():
        if file in first_row and label in numbers:
            # A detection that was merged from several windows stands for each of them.
            first = min(first_row[file] + round(start / hop), ends[file] - 1)
            cells = values[first : first + 1 + max(0, round((end - start - _WINDOW_SECONDS) / hop)), numbers[label]]
            np.maximum(cells, confidence, out=cells)
    return scores_frame(rows, values, classes)
