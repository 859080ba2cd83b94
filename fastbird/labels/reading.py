"""Reading labels in whatever form they come. `shard`, `evaluate` and `annotate` all start here."""

import logging
from pathlib import Path

import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.finding import find_files
from fastbird.files.scores import read_parquet
from fastbird.files.tables import NoHeaderError, Table, from_frame, read_table, read_text
from fastbird.labels.knowledge import UNKNOWN, Gaps
from fastbird.labels.metadata import FILE_COLUMNS, XENO_CANTO_COLUMNS, RecordingLabels, read_metadata
from fastbird.labels.taxonomy import LABEL_COLUMNS, Names
from fastbird.labels.timed import (
    END_COLUMNS,
    START_COLUMNS,
    TimedLabels,
    audacity_table,
    is_audacity,
    is_timed,
    read_timed_table,
)

log = logging.getLogger(__name__)

_HEADER_NAMES = (*FILE_COLUMNS, *LABEL_COLUMNS, "row_id", *START_COLUMNS, *END_COLUMNS, "in file", *XENO_CANTO_COLUMNS)


def read_labels(
    source: Path | pl.DataFrame, names: Names, column: str | None = None, group_by: str | None = None
) -> TimedLabels | RecordingLabels:
    """One table, or a folder of timed ones. `column` holds the labels, where its name is none of the usual ones."""
    if isinstance(source, Path) and source.is_dir():
        return _once(_read_folder(source, names, column, group_by))
    table = from_frame(source) if isinstance(source, pl.DataFrame) else read_label_table(source)
    if is_timed(table):
        return _once(read_timed_table(table, names, column, group_by))
    return read_metadata(table, names, column, group_by)


def read_timed(path: Path, names: Names, column: str | None = None, group_by: str | None = None) -> TimedLabels:
    """As `read_labels`, where only labels with times will do."""
    if not path.is_dir() and not is_timed(read_label_table(path)):
        raise FastbirdError(f"{path} has no times. It needs the columns start and end.")
    labels = read_labels(path, names, column, group_by)
    assert isinstance(labels, TimedLabels)
    return labels


def announce(labels: TimedLabels | RecordingLabels, gaps: Gaps | None = None) -> None:
    """Say where the labels came from, so that a wrong column shows."""
    line = f"Labels from {labels.source}" + (f", column {some(labels.columns)}" if labels.columns else "")
    if isinstance(labels, RecordingLabels):
        log.info(line)
        return
    log.info(f"{line}; stretches with no label are {gaps or labels.gaps}")
    if doubts := labels.spans.filter(verdict=UNKNOWN).height:
        log.info(f"{doubts} boxes have no label, a doubtful one or no review, and count as unknown")


def read_label_table(path: Path) -> Table:
    if path.suffix.lower() == ".parquet":
        return from_frame(read_parquet(path), str(path))
    text = read_text(path)
    is_text_file = path.suffix.lower() == ".txt"
    if is_text_file and is_audacity(text):
        return audacity_table(path, text)
    try:
        return read_table(path, _HEADER_NAMES, text)
    except NoHeaderError as error:
        if not is_text_file:
            raise
        raise NoHeaderError(f"{error} Audacity labels must start with two times and a tab between them.") from None


def _read_folder(folder: Path, names: Names, column: str | None, group_by: str | None) -> TimedLabels:
    parts = []
    others = []
    for name, file in find_files(folder, {".txt", ".csv", ".tsv", ".parquet"}).items():
        try:
            table = read_label_table(file)
        except NoHeaderError:
            table = None
        if table and is_timed(table):
            parts.append(read_timed_table(table, names, column, group_by, name))
        else:
            others.append(name)
    if not parts:
        raise FastbirdError(f"{folder} holds no Raven table, Audacity labels or other table with times.")
    if others:
        log.warning("Ignoring %d files that are no tables with times: %s", len(others), some(others))
    return TimedLabels(
        source=str(folder),
        spans=pl.concat(part.spans for part in parts),
        files=list(dict.fromkeys(file for part in parts for file in part.files)),
        gaps="unchecked" if any(part.gaps == "unchecked" for part in parts) else "absent",
        columns=list(dict.fromkeys(name for part in parts for name in part.columns)),
    )


def _once(labels: TimedLabels) -> TimedLabels:
    """Raven repeats a box for each view, the waveform's with no true frequencies; BirdCLEF 2026 repeats every row."""
    narrowest_first = labels.spans.with_row_index().sort(pl.col("high_hz") - pl.col("low_hz"), nulls_last=True)
    distinct = narrowest_first.unique(pl.exclude("index", "low_hz", "high_hz"), keep="first").sort("index")
    if repeats := labels.spans.height - distinct.height:
        log.info("%d repeated labels in %s count once", repeats, labels.source)
    return labels._replace(spans=distinct.drop("index"))
