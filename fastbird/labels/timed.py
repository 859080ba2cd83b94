"""Labels with times: Raven tables, Audacity labels, BirdCLEF's soundscape tables and BirdNET's results."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.finding import find_files
from fastbird.files.tables import NoHeaderError, Table, from_rows, read_table, read_text
from fastbird.labels.metadata import FILE_COLUMNS, LABEL_COLUMNS, NO_BIRD
from fastbird.labels.taxonomy import COMMON_COLUMNS, SCIENTIFIC_COLUMNS, Names

log = logging.getLogger(__name__)

Gaps = Literal["absent", "unchecked"]  # what a stretch with no label is

TOUCHING_SECONDS = 1e-3  # an overlap this small is rounding
_STARTS = ("begin time (s)", "start (s)", "start", "start_time")
_ENDS = ("end time (s)", "end (s)", "end", "end_time")
_FILES = ("begin path", "begin file", *FILE_COLUMNS)
_NAMES = (*LABEL_COLUMNS, *SCIENTIFIC_COLUMNS, *COMMON_COLUMNS, "annotation", "class")
KNOWN_COLUMNS = (*FILE_COLUMNS, *LABEL_COLUMNS, "row_id", *_STARTS, *_ENDS)
_RAVENS_OWN = r"selection|view|channel|(begin|end) .*|.*\(.*\)"  # its measurements end in their unit
_TABLE_ENDING = r"(\.Table\.\d+|\.BirdNET)?(\.selections|\.selection\.table|\.results)?\.\w+$"
_AUDACITY_LINE = r"\s*[-\d.,][-+\d.,eE]* *\t *[-\d.,][-+\d.,eE]* *(\t|\n|$)"
_BIRDCLEF_WINDOW_SECONDS = 5
_SPANS = {
    "file": pl.String,
    "start": pl.Float64,
    "end": pl.Float64,
    "label": pl.String,
    "confidence": pl.Float64,
    "group": pl.String,
}


class TimedLabels(NamedTuple):
    source: str
    spans: pl.DataFrame  # file, start, end, label (null where no bird was heard), confidence, group
    files: list[str]  # that the labels speak for, those without any label included
    gaps: Gaps  # unchecked in tables that list windows, as BirdCLEF's do; absent in those that list calls


def is_timed(table: Table) -> bool:
    return bool(table.find("row_id", *_STARTS, *_ENDS))


def read_label_table(path: Path) -> Table:
    text = read_text(path)
    if path.suffix.lower() == ".txt" and (not text.strip() or re.match(_AUDACITY_LINE, text)):
        # Audacity has no header, and puts a label's frequencies on a line that starts with a backslash.
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.lstrip()[:1] != "\\"]
        return from_rows(str(path), ["start", "end", "annotation"], [(at, line.split("\t", 2)) for at, line in lines])
    try:
        return read_table(path, KNOWN_COLUMNS, text)
    except NoHeaderError as error:
        if path.suffix.lower() != ".txt":
            raise
        raise NoHeaderError(f"{error} Audacity labels must start with two times and a tab between them.") from None


def read_timed(path: Path, names: Names, column: str | None = None, group_by: str | None = None) -> TimedLabels:
    """One table, or a folder of them. A table that names no file speaks for the audio of its own name."""
    if not path.is_dir():
        return timed_labels(read_label_table(path), names, column, group_by)
    parts = []
    others = []
    for name, file in find_files(path, {".txt", ".csv", ".tsv"}).items():
        try:
            table = read_label_table(file)
        except NoHeaderError:
            table = None
        if table and is_timed(table):
            parts.append(timed_labels(table, names, column, group_by, name))
        else:
            others.append(name)
    if not parts:
        raise FastbirdError(f"{path} holds no Raven table, Audacity labels or other table with times.")
    if others:
        log.warning("Ignoring %d files that are no tables with times: %s", len(others), some(others))
    files = list(dict.fromkeys(file for part in parts for file in part.files))
    gaps: Gaps = "unchecked" if any(part.gaps == "unchecked" for part in parts) else "absent"
    return TimedLabels(str(path), _once(pl.concat(part.spans for part in parts), str(path)), files, gaps)


def _once(spans: pl.DataFrame, source: str) -> pl.DataFrame:
    distinct = spans.unique(maintain_order=True)
    if repeats := spans.height - distinct.height:
        log.info("%d repeated labels in %s count once", repeats, source)
    return distinct


def timed_labels(
    table: Table, names: Names, column: str | None = None, group_by: str | None = None, table_name: str = ""
) -> TimedLabels:
    """`column` holds the labels, where its name is none of the usual ones. Known names become their class."""
    own_audio = re.sub(_TABLE_ENDING, "", table_name or Path(table.source).name, flags=re.IGNORECASE)
    if not is_timed(table):
        raise FastbirdError(f"{table.source} has no times. It needs the columns start and end.")
    if table.cells.is_empty():
        return TimedLabels(table.source, pl.DataFrame(schema=_SPANS), [own_audio], "absent")
    by_row_id = bool(table.find("row_id")) and not table.find(*_STARTS)
    places = _row_id_places(table) if by_row_id else _places(table, own_audio)
    lists_windows = by_row_id or (
        bool(table.find("primary_label")) and (places["end"] - places["start"] == _BIRDCLEF_WINDOW_SECONDS).all()
    )
    cells = _label_cells(table, column, names)
    # People keep a Confidence of their own, such as "sure". Only BirdNET's is used, and checked there.
    confidence = table.text("confidence", required=False).str.replace(",", ".").cast(pl.Float64, strict=False)
    groups = table.text(group_by) if group_by else None
    spans = places.with_columns(label=cells, confidence=confidence, group=groups).cast(_SPANS)  # type: ignore[arg-type]
    if not lists_windows and cells.has_nulls():
        log.warning("Ignoring %d rows of %s that have no label", cells.null_count(), table.source)
        spans = spans.drop_nulls("label")
    listed = pl.col("label").fill_null(NO_BIRD).str.extract_all(r"[^\s;]+" if by_row_id else r"[^;]+")
    label = pl.col("label").str.strip_chars()
    spans = spans.with_columns(listed).explode("label")
    spans = spans.with_columns(pl.when(~label.str.to_lowercase().is_in([NO_BIRD, ""])).then(label))
    spans = spans.with_columns(names.resolved(spans["label"]))
    files = places["file"].unique(maintain_order=True).to_list()
    spans = spans if table_name else _once(spans, table.source)  # a folder's are counted together
    return TimedLabels(table.source, spans, files, "unchecked" if lists_windows else "absent")


def _row_id_places(table: Table) -> pl.DataFrame:
    row_ids = table.text("row_id")
    parts = row_ids.str.extract_groups(r"^(.+)_(\d+)$").struct.unnest()
    table.refuse(parts["1"].is_null(), row_ids.name, "must be <file>_<end second>")
    ends = parts["2"].cast(pl.Float64)
    return pl.DataFrame({"file": parts["1"], "start": ends - _BIRDCLEF_WINDOW_SECONDS, "end": ends})


def _places(table: Table, own_audio: str) -> pl.DataFrame:
    end_column = table.text(*_ENDS).name
    starts = _seconds(table, table.text(*_STARTS).name)
    ends = _seconds(table, end_column)
    table.refuse(ends < starts, end_column, "must not come before the start")
    files = table.text(*_FILES) if table.find(*_FILES) else pl.Series([own_audio] * len(starts))
    # In a Raven table over many files, times run on across them.
    if offset := table.find("file offset (s)"):
        offsets = _seconds(table, offset)
        starts, ends = offsets, (offsets + ends - starts).round(6)
    elif table.find("begin time (s)") and files.n_unique() > 1:
        raise FastbirdError(f"{table.source} covers several files. In Raven, add the measurement File Offset (s).")
    return pl.DataFrame({"file": files, "start": starts, "end": ends})


def _label_cells(table: Table, column: str | None, names: Names) -> pl.Series:
    """Where several columns name the species, as BirdNET's do, each row takes the first name that is known."""
    if column:
        return table.text(column, required=not table.find(column))
    usual: Sequence[str] = [found for name in _NAMES if (found := table.find(name))]
    if not usual and table.find("begin time (s)"):
        usual = [name for name in table.columns if not re.fullmatch(_RAVENS_OWN, name, re.IGNORECASE)]
        usual = usual if len(usual) == 1 else []
    if not usual:
        raise FastbirdError(
            f"Cannot tell which column of {table.source} holds the labels. "
            f"Name it with --label-column; it has: {some(table.columns, 12)}."
        )
    columns = [table.cells[name] for name in usual]
    filled = next((cells for cells in columns if cells.is_not_null().any()), columns[0])
    return pl.select(pl.coalesce(*map(names.classes_of, columns), filled)).to_series()


def _seconds(table: Table, column: str) -> pl.Series:
    """Seconds or H:MM:SS. `5:00` could be minutes or hours, and is refused."""
    cells = table.with_decimal_points(column)
    parts = cells.str.extract_groups(r"^(?:(\d+):(\d\d?):)?(\d*\.?\d+(?:[eE][-+]?\d+)?)$").struct.unnest()
    parts = parts.cast(pl.Float64)
    table.refuse(parts["3"].is_null(), column, "must be seconds or HH:MM:SS")
    return parts["1"].fill_null(0) * 3600 + parts["2"].fill_null(0) * 60 + parts["3"]
