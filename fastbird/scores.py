"""The scores table: `file`, `start` and `end` in seconds, then one probability for each class."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.folders import atomic, locked
from fastbird.tables import as_text, header_as_text, read_table

KEY_COLUMNS = ("file", "start", "end")


def scores_frame(
    rows: Sequence[tuple[str, float, float]], probabilities: np.ndarray, classes: Sequence[str]
) -> pl.DataFrame:
    """`rows` are (file, start, end), and `probabilities` is [rows, classes]."""
    if not np.isfinite(probabilities).all():
        file, start, _ = rows[int(np.isfinite(probabilities).all(axis=1).argmin())]
        raise FastbirdError(f"The model's score for {file} at {start:g} s is not a number.")
    keys = pl.DataFrame(
        rows, schema={"file": pl.String, "start": pl.Float64, "end": pl.Float64}, orient="row"
    )
    return keys.hstack(pl.from_numpy(probabilities.astype(np.float32), schema=list(classes), orient="row"))


def read_scores(path: Path) -> pl.DataFrame:
    if path.suffix.lower() == ".parquet":
        try:
            return checked_scores(pl.read_parquet(path, glob=False), str(path))
        except pl.exceptions.PolarsError as error:
            raise FastbirdError(f"{path} is not a readable Parquet file.") from error
    table = read_table(path, KEY_COLUMNS)
    file, start, end = (table.text(name).name for name in KEY_COLUMNS)
    classes = [name for name in table.columns if name not in (file, start, end)]
    keys = (
        table.text(file).alias("file"),
        table.numbers(start).alias("start"),
        table.numbers(end).alias("end"),
    )
    return checked_scores(pl.DataFrame([*keys, *map(table.numbers, classes)]), str(path))


def checked_scores(scores: pl.DataFrame, source: str) -> pl.DataFrame:
    classes = [name for name in scores.columns if name not in KEY_COLUMNS]
    if not classes or not set(KEY_COLUMNS) <= set(scores.columns):
        raise FastbirdError(f"{source} needs the columns file, start and end, then one for each class.")
    scores = scores.cast(dict.fromkeys(classes, pl.Float32), strict=False)
    if bad := [name for name in classes if not scores[name].is_between(0, 1).fill_null(False).all()]:
        raise FastbirdError(f"{source}: the scores of {some(bad)} are not all probabilities from 0 to 1.")
    return scores


def write_scores(parts: Iterable[pl.DataFrame], path: Path) -> None:
    """Write one or more parts as they come. `path` changes only once all are written."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise FastbirdError(f"Cannot write {path}: --out must end in .csv or .parquet.")
    if path.exists() and not _holds_scores(path):
        raise FastbirdError(f"{path} exists and is not a scores table. Choose another --out.")
    work = path.with_name(f".{path.name}.fastbird-parts")
    work.mkdir(parents=True, exist_ok=True)
    with locked(work / "lock", path):
        try:
            with atomic(path) as scratch:
                if path.suffix.lower() == ".csv":
                    _write_csv(parts, scratch)
                else:
                    _write_parquet(parts, scratch, work)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _write_csv(parts: Iterable[pl.DataFrame], path: Path) -> None:
    with path.open("wb") as file:
        for number, part in enumerate(parts):
            safe = part.with_columns(as_text(pl.col("file"))).rename(header_as_text)
            safe.write_csv(file, include_header=number == 0)


def _write_parquet(parts: Iterable[pl.DataFrame], path: Path, work: Path) -> None:
    written = []
    for number, part in enumerate(parts):
        written.append(work / f"{number}.parquet")
        part.write_parquet(written[-1])
    pl.scan_parquet(written, glob=False).sink_parquet(path, row_group_size=16_384)


def _holds_scores(path: Path) -> bool:
    """Whether `predict` could have written this file. A table of labels has text or whole numbers."""
    try:
        with path.open("rb") as file:
            head = (
                pl.read_csv(file, n_rows=100)
                if path.suffix.lower() == ".csv"
                else pl.read_parquet(file, n_rows=1)
            )
    except (pl.exceptions.PolarsError, OSError):
        return False
    values = head.dtypes[len(KEY_COLUMNS) :]
    return tuple(head.columns[:3]) == KEY_COLUMNS and bool(values) and all(kind.is_float() for kind in values)
