"""The scores table: `file`, `start` and `end` in seconds, then one probability for each class."""

import csv
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from fastbird import limits
from fastbird.errors import FastbirdError, some
from fastbird.files.spool import Spool
from fastbird.files.tables import from_text, header_from_text, read_table, write_tables

log = logging.getLogger(__name__)

KEY_COLUMNS = ("file", "start", "end")
_CELLS_A_BATCH = 8_000_000
_BYTES_READ_WHOLE = {".parquet": 16_000_000}
_NOTES = {"note", "notes", "comment", "comments", "valid", "correct", "checked", "reviewed", "verified"}


def scores_frame(
    rows: Sequence[tuple[str, float, float]], probabilities: np.ndarray, classes: Sequence[str]
) -> pl.DataFrame:
    """A scores table. `rows` are (file, start, end), and `probabilities` is [rows, classes]."""
    # With thousands of classes, this takes a quarter of the time of `from_numpy`.
    values = pl.Series(probabilities.astype(np.float32, copy=False)).arr.to_struct(list(classes)).struct.unnest()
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


def score_batches(path: Path, keys_only: bool = False) -> Iterator[pl.DataFrame]:
    """A table of any size. A large one comes in batches that split no file, if its files' rows lie together.

    With `keys_only`, the classes may be left out.
    """
    if not path.is_file() or path.stat().st_size <= _BYTES_READ_WHOLE.get(path.suffix.lower(), limits.TABLE_BYTES):
        yield read_scores(path)
        return
    held = None
    try:
        for piece in (_parquet_pieces if path.suffix.lower() == ".parquet" else _csv_pieces)(path, keys_only):
            rows = (checked_times if keys_only else checked_scores)(piece, str(path))
            rows = rows if held is None else pl.concat([held, rows])
            whole_files = int((rows["file"] == rows["file"][-1]).arg_max() or 0)
            yield rows[:whole_files]
            held = rows[whole_files:]
    except (pl.exceptions.PolarsError, ValueError, csv.Error) as error:
        raise FastbirdError(f"{path} is damaged, or is too large to read unless it is as predict wrote it.") from error
    if held is not None:
        yield held


def _parquet_pieces(path: Path, keys_only: bool) -> Iterator[pl.DataFrame]:
    table = pl.scan_parquet(path.resolve(), glob=False).select(KEY_COLUMNS if keys_only else pl.all())
    rows = max(1, _CELLS_A_BATCH // len(table.collect_schema()))
    for first in range(0, table.select(pl.len()).collect().item(), rows):
        yield table.slice(first, rows).collect()


def _csv_pieces(path: Path, keys_only: bool) -> Iterator[pl.DataFrame]:
    """Read by us, since polars would map the whole file."""
    with path.open("rb") as file:
        schema = _schema_as_written(file.readline().decode())
        while piece := file.read(_CELLS_A_BATCH * 4) + file.readline():
            while piece.count(b'"') % 2 and (rest := file.readline()):  # a line break in a name
                piece += rest
            yield _rows_as_written(piece, schema, skip_rows=0, keys_only=keys_only)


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
    with path.open("rb") as file:
        return _rows_as_written(path, _schema_as_written(file.readline().decode()), skip_rows=1)


def _schema_as_written(header: str) -> dict[str, Any]:
    names = [header_from_text(name) for name in next(csv.reader([header]), [])]
    is_plain = all(name and name == name.strip() for name in names)
    if tuple(names[:3]) != KEY_COLUMNS or len(set(names)) < len(names) or not is_plain:
        raise ValueError(header)
    return dict.fromkeys(names, pl.Float32) | {"file": pl.String, "start": pl.Float64, "end": pl.Float64}


def _rows_as_written(
    source: Path | bytes, schema: dict[str, Any], skip_rows: int, keys_only: bool = False
) -> pl.DataFrame:
    table = pl.scan_csv(source, schema=schema, has_header=False, skip_rows=skip_rows, glob=False)
    scores = table.select(KEY_COLUMNS if keys_only else pl.all()).collect(engine="streaming")
    if scores.is_empty() or any(column.has_nulls() for column in scores):  # to polars, a lone CR ends no line
        raise ValueError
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
    in_range = scores.select(pl.col(classes).is_between(0, 1).fill_null(False).all()).row(0, named=True)
    if bad := [name for name in classes if not in_range[name]]:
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
        write_tables(parts, path)
        return
    waiting = Spool(path.parent)  # since polars writes Parquet in one go
    for part in parts:
        waiting.add(part)
        schema = part.schema
    with path.open("wb") as file:
        stream = register_io_source(lambda *_: iter(waiting), schema=schema)
        stream.sink_parquet(file, row_group_size=16_384, metadata=metadata)
