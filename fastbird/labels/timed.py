"""Tables of labels with times: Raven's, Audacity's, Kaleidoscope's, OpenSoundscape's, BirdCLEF's and BirdNET's."""

import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import polars as pl

from fastbird.errors import FastbirdError
from fastbird.files.tables import Table, from_rows, unquoted
from fastbird.labels.columns import (
    AUTHOR_COLUMNS,
    SITE_COLUMNS,
    RowLabels,
    read_one_hot,
    read_row_labels,
    split_labels,
)
from fastbird.labels.flags import CONFIDENCE_COLUMNS, is_unsure
from fastbird.labels.knowledge import ABSENT, PRESENT, SPANS, UNKNOWN, Gaps
from fastbird.labels.metadata import FILE_COLUMNS
from fastbird.labels.taxonomy import NO_BIRD, Names

START_COLUMNS = ("begin time (s)", "start (s)", "start", "start_time")
END_COLUMNS = ("end time (s)", "end (s)", "end", "end_time")
_FILES = ("begin path", "begin file", *FILE_COLUMNS, "input")
_BANDS = {"low_hz": ("low freq (hz)", "low_f", "low_hz"), "high_hz": ("high freq (hz)", "high_f", "high_hz")}
_TABLE_ENDING = r"(\.Table\.\d+|\.BirdNET)?(\.selections|\.selection\.table|\.results(\.r|\.kaleidoscope)?)?\.\w+$"
_AUDACITY_LINE = r'\s*"?[-\d.,][-+\d.,eE]*"? *\t *"?[-\d.,][-+\d.,eE]*"? *(\t|\n|$)'
_SCORED_TEXT = r"(.+?)(?:[;\t] *|,? +\(?)([01][.,]\d+)\)?"  # as detectors write Audacity's labels
_BIRDCLEF_WINDOW_SECONDS = 5
TIMED_SPANS = pl.Schema(
    SPANS | dict.fromkeys(["end_file", "source", "site"], pl.String()) | {"confidence": pl.Float64()}
)


class TimedLabels(NamedTuple):
    source: str
    spans: pl.DataFrame  # with the columns of TIMED_SPANS
    files: list[str]  # that the labels speak for, those without any label included
    gaps: Gaps  # absent in tables that list calls; unchecked in those that list windows, or judge detections
    columns: list[str]  # that the labels came from


def is_timed(table: Table) -> bool:
    return bool(table.find("row_id", *START_COLUMNS, *END_COLUMNS) or _is_kaleidoscopes(table))


def _is_kaleidoscopes(table: Table) -> bool:
    return all(map(table.find, ("in file", "offset", "duration")))


def is_audacity(text: str) -> bool:
    return not text.strip() or bool(re.match(_AUDACITY_LINE, text))


def audacity_table(path: Path, text: str) -> Table:
    """It has no header. A line that starts with a backslash holds the frequencies of the label above."""
    rows: list[tuple[int, list[str]]] = []
    for number, line in enumerate(text.split("\n"), 1):
        first, second, label, *rest = [*map(unquoted, line.split("\t")), "", "", ""]
        if first == "\\" and rows:
            rows[-1][1][-2:] = second, label
        elif first != "\\":
            scored = re.fullmatch(_SCORED_TEXT, f"{label}\t{rest[0]}".strip())
            label, confidence = scored.groups() if scored else (label, "")
            birdnets = re.fullmatch(r"([A-Z][^,_;]+)(?:, |_)([^;]+)", label) if confidence else None
            name, common_name = birdnets.groups() if birdnets else (label, "")
            rows.append((number, [first, second, name, common_name, confidence, "", ""]))
    return from_rows(str(path), ["start", "end", "label", "common_name", "confidence", *_BANDS], rows)


def read_timed_table(
    table: Table, names: Names, column: str | None = None, group_by: str | None = None, table_name: str = ""
) -> TimedLabels:
    """A table that names no file speaks for the audio of its own name, which is `table_name` in a folder of them."""
    own_audio = re.sub(_TABLE_ENDING, "", table_name or Path(table.source).name, flags=re.IGNORECASE)
    if table.cells.is_empty():
        return TimedLabels(table.source, pl.DataFrame(schema=TIMED_SPANS), [own_audio], "absent", [])
    by_row_id = bool(table.find("row_id")) and not table.find(*START_COLUMNS)
    places = _row_id_places(table) if by_row_id else _places(table, own_audio)
    labels = _row_labels(table, names, column)
    if by_row_id:
        labels = labels._replace(present=labels.present.str.replace_all(r"\s+", ";"))
    are_windows = (places["end"] - places["start"] == _BIRDCLEF_WINDOW_SECONDS).all()
    lists_windows = by_row_id or (bool(table.find("primary_label")) and are_windows)
    if lists_windows and not labels.judges_detections:
        labels = labels._replace(present=labels.present.fill_null(NO_BIRD))

    rows = places.with_columns(
        source=table.text(group_by) if group_by else table.text(*AUTHOR_COLUMNS, required=False),
        site=table.text(*SITE_COLUMNS, required=False),
        end_file=table.text("end path", "end file", required=False),
        confidence=_numbers_or_null(table, CONFIDENCE_COLUMNS),
        **{name: _numbers_or_null(table, columns) for name, columns in _BANDS.items()},
    )
    leaves_gaps = lists_windows or labels.judges_detections or table.find("absent", "unknown")
    files = places["file"].unique(maintain_order=True).to_list()
    gaps: Gaps = "unchecked" if leaves_gaps else "absent"
    return TimedLabels(table.source, _spans(rows, labels, names), files, gaps, labels.columns)


def _row_labels(table: Table, names: Names, column: str | None) -> RowLabels:
    place_columns = [found for each in (_FILES, START_COLUMNS, END_COLUMNS) if (found := table.find(*each))]
    if not column and (one_hot := read_one_hot(table, place_columns, names)):
        return one_hot
    labels = read_row_labels(table, names, column)
    return labels._replace(
        absent=labels.absent.fill_null(table.text("absent", required=False)),
        unknown=labels.unknown.fill_null(table.text("unknown", required=False)),
    )


def _spans(rows: pl.DataFrame, labels: RowLabels, names: Names) -> pl.DataFrame:
    """A span for each label of each row."""
    cells = {PRESENT: labels.present, ABSENT: labels.absent, UNKNOWN: labels.unknown}
    rows = rows.with_row_index("row").with_columns(**cells)
    is_empty_list = pl.col(PRESENT).str.contains(r"^\[[\s'\"]*\]$")
    says_nothing = pl.all_horizontal(pl.col(*cells).is_null())
    rows = rows.with_columns(
        pl.when(is_empty_list).then(pl.lit(NO_BIRD)).otherwise(PRESENT).alias(PRESENT),
        pl.when(says_nothing).then(pl.lit("?")).otherwise(UNKNOWN).alias(UNKNOWN),  # a box with no label
        complete=pl.col(PRESENT).is_not_null() & pl.col(ABSENT).is_null() & (not labels.judges_detections),
    )
    spans = pl.concat(
        rows.with_columns(label=split_labels(pl.col(verdict)), verdict=pl.lit(verdict))
        .filter(pl.col("label").list.len() > 0)
        .explode("label")
        for verdict in cells
    ).sort("row", maintain_order=True)

    label = pl.col("label")
    is_class = pl.lit(names.classes_of(spans["label"]).is_not_null())
    is_no_bird = label.str.to_lowercase() == NO_BIRD
    is_nameless = ~is_class & (is_unsure(label) | label.str.contains(r"^\?+$"))
    is_doubted = is_nameless | (~is_class & label.str.ends_with("?"))
    spans = spans.with_columns(
        label=pl.when(is_class).then(label).when(~is_no_bird & ~is_nameless).then(label.str.strip_chars_end("? ")),
        verdict=pl.when(is_doubted | (is_no_bird & (pl.col("verdict") != PRESENT)))
        .then(pl.lit(UNKNOWN))
        .when(is_no_bird)
        .then(pl.lit(ABSENT))
        .otherwise("verdict"),
        complete=pl.when(is_no_bird).then(pl.col("verdict") == PRESENT).otherwise(pl.col("complete") & ~is_nameless),
    )
    return spans.with_columns(names.resolved(spans["label"])).select(TIMED_SPANS.names()).cast(TIMED_SPANS)


def _row_id_places(table: Table) -> pl.DataFrame:
    row_ids = table.text("row_id")
    parts = row_ids.str.extract_groups(r"^(.+)_(\d+)$").struct.unnest()
    table.refuse(parts["1"].is_null(), row_ids.name, "must be <file>_<end second>")
    ends = parts["2"].cast(pl.Float64)
    return pl.DataFrame({"file": parts["1"], "start": ends - _BIRDCLEF_WINDOW_SECONDS, "end": ends})


def _places(table: Table, own_audio: str) -> pl.DataFrame:
    if _is_kaleidoscopes(table):
        parts = [table.text(name, required=False) for name in ("indir", "folder")] + [table.text("in file")]
        files = pl.select(pl.concat_str(parts, separator="/", ignore_nulls=True)).to_series()
        starts, durations = (_seconds(table, table.text(name).name) for name in ("offset", "duration"))
        return pl.DataFrame({"file": files, "start": starts, "end": (starts + durations).round(6)})
    end_column = table.text(*END_COLUMNS).name
    starts = _seconds(table, table.text(*START_COLUMNS).name)
    ends = _seconds(table, end_column)
    table.refuse(ends < starts, end_column, "must not come before the start")
    files = table.text(*_FILES) if table.find(*_FILES) else pl.Series([own_audio] * len(starts))
    # In a Raven table over a sequence of files, times run on across them.
    if offset := table.find("file offset (s)", "file offset"):
        offsets = _seconds(table, offset)
        return pl.DataFrame({"file": files, "start": offsets, "end": (offsets + ends - starts).round(6)})
    if table.find("begin time (s)") and (files.n_unique() > 1 or not _is_first_file(table, files[0], own_audio)):
        raise FastbirdError(
            f"{table.source} may cover a sequence of files, across which its times run on. In Raven, add the "
            "measurement File Offset (s); or, if it is of one file, name it after that."
        )
    return pl.DataFrame({"file": files, "start": starts, "end": ends})


def _is_first_file(table: Table, file: str, own_audio: str) -> bool:
    """Raven names a table after the first file of its sequence."""
    stem = re.escape(PureWindowsPath(file).stem)
    is_named_so = re.match(rf"{stem}(?![a-z0-9])", PureWindowsPath(own_audio).name, re.IGNORECASE)
    return bool(is_named_so) or not table.find("begin path", "begin file")


def _seconds(table: Table, column: str) -> pl.Series:
    """Seconds or H:MM:SS. `5:00` could be minutes or hours, and is refused."""
    cells = table.with_decimal_points(column)
    parts = cells.str.extract_groups(r"^(?:(\d+):(\d\d?):)?(\d*\.?\d+(?:[eE][-+]?\d+)?)$").struct.unnest()
    parts = parts.cast(pl.Float64)
    table.refuse(parts["3"].is_null(), column, "must be seconds or HH:MM:SS")
    return parts["1"].fill_null(0) * 3600 + parts["2"].fill_null(0) * 60 + parts["3"]


def _numbers_or_null(table: Table, columns: tuple[str, ...]) -> pl.Series:
    return table.text(*columns, required=False).str.replace(",", ".").cast(pl.Float64, strict=False).fill_nan(None)
