"""The scores table: `file`, `start` and `end` in seconds, then one probability for each class."""

import csv
import logging
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from fastbird.errors import FastbirdError, some
from fastbird.files.folders import PathLike
from fastbird.files.tables import from_text, header_from_text, read_table, write_table

log = logging.getLogger(__name__)

KEY_COLUMNS = ("file", "start", "end")
_NOTES = {"note", "notes", "comment", "comments", "valid", "correct", "checked", "reviewed", "verified"}


def scores_frame(
    rows: Sequence[tuple[str, float, float]], probabilities: np.ndarray, classes: Sequence[str]
) -> pl.DataFrame:
    """A scores table. `rows` are (file, start, end), and `probabilities` is [rows, classes]."""
    values = pl.from_numpy(probabilities.astype(np.float32, copy=False), schema=list(classes), orient="row")
    return keys_frame(rows).hstack(values)


def embeddings_frame(rows: Sequence[tuple[str, float, float]], embeddings: np.ndarray) -> pl.DataFrame:
    return keys_frame(rows).with_columns(pl.Series("embedding", embeddings))


def keys_frame(rows: Sequence[tuple[str, float, float]]) -> pl.DataFrame:
    return pl.DataFrame(rows, schema={"file": pl.String, "start": pl.Float64, "end": pl.Float64}, orient="row")


def read_parquet(path: Path) -> pl.DataFrame:
    try:
        return pl.read_parquet(path.resolve(strict=True), glob=False)
    except pl.exceptions.PolarsError as error:
        raise FastbirdError(f"{path} is not a readable Parquet file.") from error


def scores_of(scores: PathLike | pl.DataFrame) -> pl.DataFrame:
    frame = checked_scores(scores, "the table") if isinstance(scores, pl.DataFrame) else read_scores(Path(scores))
    if frame.is_empty():
        raise FastbirdError("The scores table has no rows.")
    return frame


def read_scores(path: Path) -> pl.DataFrame:
    if path.suffix.lower() == ".parquet":
        return checked_scores(read_parquet(path), str(path))
    with suppress(pl.exceptions.PolarsError, ValueError, csv.Error):
        return checked_scores(_as_written(path), str(path))
    table = read_table(path, (*KEY_COLUMNS, "start_time", "end_time"))
    file = table.text("file").name
    start, end = (table.text(name, f"{name}_time").name for name in ("start", "end"))  # the second are OpenSoundscape's
    classes = classes_of(_without_notes(table.cells.select(table.columns).drop(file, start, end), str(path)))
    require_class_names(classes)
    keys = (table.text(file).alias("file"), table.numbers(start).alias("start"), table.numbers(end).alias("end"))
    return checked_scores(pl.DataFrame([*keys, *map(table.numbers, classes)]), str(path))


def _as_written(path: Path) -> pl.DataFrame:
    """A CSV exactly as `predict` writes it, which can run to gigabytes. Anything else raises."""
    with path.open(encoding="utf-8", newline="") as file:
        names = [header_from_text(name) for name in next(csv.reader(file), [])]
    if (
        tuple(names[:3]) != KEY_COLUMNS
        or len(set(names)) < len(names)
        or any(name != name.strip() or not name for name in names)
    ):
        raise ValueError(path)
    schema = dict.fromkeys(names, pl.Float32) | {"file": pl.String, "start": pl.Float64, "end": pl.Float64}
    scores = pl.scan_csv(path, schema=schema, has_header=False, skip_rows=1, glob=False).collect(engine="streaming")  # type: ignore[arg-type]
    if scores.is_empty() or any(column.has_nulls() for column in scores):  # to polars, a lone CR ends no line
        raise ValueError(path)
    return scores.with_columns(from_text(pl.col("file").str.strip_chars()))


def classes_of(scores: pl.DataFrame) -> list[str]:
    return [name for name in scores.columns if name not in KEY_COLUMNS]


def require_class_names(classes: Iterable[str]) -> None:
    # Polars takes `*` and `^...$` for patterns of column names.
    if bad := [name for name in classes if name in (*KEY_COLUMNS, "*") or (name[:1], name[-1:]) == ("^", "$")]:
        raise FastbirdError(f"A class cannot be named {some(bad)}: that cannot head its column of scores. Rename it.")


def _without_notes(scores: pl.DataFrame, source: str) -> pl.DataFrame:
    """A column of text that holds no score, or a reviewer's note, is no class."""
    texts = [scores[name] for name in classes_of(scores) if scores[name].dtype in (pl.String, pl.Boolean)]
    is_score = r"^[01]?[.,]\d|^[01]$|^\d([.,]\d+)?[eE]-"
    notes = [cells.name for cells in texts if not cells.cast(pl.String).str.contains(is_score).any()]
    notes = [name for name in notes if name.casefold() in _NOTES or scores[name].is_not_null().any()]
    notes += [name for name in classes_of(scores) if name.casefold() in _NOTES and name not in notes]
    if notes:
        log.warning("Ignoring the columns of %s that hold no scores: %s", source, some(notes))
    return scores.drop(notes)


def checked_scores(scores: pl.DataFrame, source: str) -> pl.DataFrame:
    scores = _without_notes(scores, source)
    classes = classes_of(scores)
    if not classes or not set(KEY_COLUMNS) <= set(scores.columns):
        raise FastbirdError(f"{source} needs the columns file, start and end, then one for each class.")
    require_class_names(classes)
    scores = scores.cast(dict.fromkeys(classes, pl.Float32), strict=False)
    if bad := [name for name in classes if not scores[name].is_between(0, 1).fill_null(False).all()]:
        raise FastbirdError(f"{source}: the scores of {some(bad)} are not all probabilities from 0 to 1.")
    return checked_times(scores, source)


def checked_times(scores: pl.DataFrame, source: str) -> pl.DataFrame:
    try:
        scores = scores.cast({"file": pl.String, "start": pl.Float64, "end": pl.Float64})
    except pl.exceptions.PolarsError:
        raise FastbirdError(f"{source}: start and end must be seconds.") from None
    in_order = (scores["start"] >= 0) & (scores["start"] <= scores["end"]) & scores["end"].is_finite()
    if not (in_order & scores["file"].is_not_null()).fill_null(False).all():
        raise FastbirdError(f"{source}: every row needs a file, and a start that is not after its end.")
    return scores


def write_parts(parts: Iterable[pl.DataFrame], path: Path, suffix: str, metadata: dict[str, str] | None = None) -> None:
    """Write a table whose parts come one by one, as `.csv` or `.parquet`."""
    if suffix == ".csv":
        with path.open("wb") as file:
            for number, part in enumerate(parts):
                write_table(part, file, header=number == 0)
        return
    # Polars writes Parquet in one go, so the parts wait in a nameless file, which a kill cannot leave behind.
    with tempfile.TemporaryFile(dir=path.parent) as waiting, path.open("wb") as file:
        sizes = []
        for part in parts:
            sizes.append(waiting.write(part.write_ipc(None).getbuffer()))
            schema = part.schema
        waiting.seek(0)
        stream = register_io_source(lambda *_: (pl.read_ipc(waiting.read(size)) for size in sizes), schema=schema)
        stream.sink_parquet(file, row_group_size=16_384, metadata=metadata)
