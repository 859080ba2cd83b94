"""Users' labels: metadata tables, class lists, timed labels, and matching their file names to audio."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.tables import Table, normal, read_table

FILE_COLUMNS = ("filename", "file", "file_name", "path", "filepath")
LABEL_COLUMNS = ("primary_label", "ebird_code", "species_code", "label", "labels", "birds", "species")
START_COLUMNS = ("start", "start_time", "start (s)", "begin time (s)")
END_COLUMNS = ("end", "end_time", "end (s)", "end time (s)")
KNOWN_COLUMNS = (*FILE_COLUMNS, *LABEL_COLUMNS, "row_id", "start", "end")
NO_BIRD = "nocall"
_BIRDCLEF_WINDOW_SECONDS = 5


def metadata(table: Table) -> pl.DataFrame:
    """One row for each listed recording: file, primary, secondary, author, rating, license."""
    # BirdCLEF writes a Python list as text; people also write `a;b`.
    listed = table.text("secondary_labels", required=False).fill_null("")
    names = listed.str.extract_all(r"""'[^']*'\s*[,\]]|"[^"]*"|[^\s\[\],;][^\[\],;]*""")
    names = names.list.eval(pl.element().str.strip_chars("'\"],; \t"))
    ratings = table.text("rating", required=False).str.replace(",", ".")
    return pl.DataFrame(
        {
            "file": table.text(*FILE_COLUMNS),
            "primary": table.text(*LABEL_COLUMNS),
            "secondary": names.list.eval(pl.element().filter(pl.element() != "")),
            "author": table.text("author", "recordist", required=False),
            "rating": ratings.cast(pl.Float32, strict=False),
            "license": table.text("license", "licence", required=False),
        }
    )


def read_classes(path: Path) -> list[str]:
    """The ordered classes of a taxonomy, or of a sample submission with one column a class."""
    table = read_table(path, (*LABEL_COLUMNS, "row_id"))
    if row_id := table.find("row_id"):
        return [] if table.find("birds", "target") else [name for name in table.columns if name != row_id]
    return table.text(*LABEL_COLUMNS).unique(maintain_order=True).to_list()


class TimedLabels(NamedTuple):
    spans: pl.DataFrame  # file, start, end, label; the label is null where no bird was heard
    lists_checked_windows: bool  # as BirdCLEF's tables do, rather than single calls


def is_timed(table: Table) -> bool:
    return bool(table.find("row_id", *START_COLUMNS, *END_COLUMNS))


def timed_labels(table: Table) -> TimedLabels:
    """BirdCLEF's soundscape labels of 2021 or 2026, or any table of file, start, end and label."""
    if row_id := table.find("row_id"):
        parts = table.text(row_id).str.extract_groups(r"^(.+)_(\d+)$").struct.unnest()
        table.refuse(parts["1"].is_null(), row_id, "must be <file>_<end second>")
        files, ends = parts["1"], parts["2"].cast(pl.Float64)
        starts, names, checked = ends - _BIRDCLEF_WINDOW_SECONDS, r"[^\s;]+", True
    else:
        files, end_column = table.text(*FILE_COLUMNS), table.text(*END_COLUMNS).name
        starts, ends = _seconds(table, table.text(*START_COLUMNS).name), _seconds(table, end_column)
        table.refuse(ends < starts, end_column, "must not come before the start")
        on_grid = (ends - starts == _BIRDCLEF_WINDOW_SECONDS) & table.text(end_column).str.contains(":")
        names, checked = r"[^;]+", bool(table.find("primary_label")) and on_grid.all()
    cells = table.text(*LABEL_COLUMNS, required=table.find(*LABEL_COLUMNS) is None)
    labels = cells.fill_null(NO_BIRD).str.extract_all(names)
    spans = pl.DataFrame({"file": files, "start": starts, "end": ends, "label": labels}).explode("label")
    label = pl.col("label").str.strip_chars()
    spans = spans.with_columns(pl.when(~label.str.to_lowercase().is_in([NO_BIRD, ""])).then(label))
    return TimedLabels(spans.unique(maintain_order=True), checked)


def _seconds(table: Table, column: str) -> pl.Series:
    """Seconds or H:MM:SS. `5:00` could be minutes or hours, and is refused."""
    cells = table.cells[column].str.replace(",", ".")
    parts = cells.str.extract_groups(r"^(?:(\d+):(\d\d?):)?(\d*\.?\d+(?:[eE][-+]?\d+)?)$").struct.unnest()
    parts = parts.cast(pl.Float64)
    table.refuse(parts["3"].is_null(), column, "must be seconds or HH:MM:SS")
    return parts["1"].fill_null(0) * 3600 + parts["2"].fill_null(0) * 60 + parts["3"]


class FileMatcher:
    """Finds the audio file that a table means, when either side may leave out folders or the extension."""

    def __init__(self, files: Iterable[str]) -> None:
        self._by_name: defaultdict[str, list[str]] = defaultdict(list)
        for file in files:
            path = PurePosixPath(normal(file).casefold())
            # BirdCLEF 2021 adds a date to the name that its labels use.
            for name in {path.name, path.stem, re.sub(r"_\d{8}$", "", path.stem)}:
                self._by_name[name].append(file)

    def find(self, written: str, folder_hint: str | None = None) -> str | None:
        path = PurePosixPath(normal(written).replace("\\", "/"))
        named = self._by_name.get(path.name.casefold()) or self._by_name.get(path.stem.casefold(), [])
        # The folders that both sides give must agree, from the file upwards.
        agreeing = {}
        for file in named:
            found = PurePosixPath(normal(file))
            pairs = list(zip(found.parent.parts[::-1], path.parent.parts[::-1], strict=False))
            if all(ours.casefold() == theirs.casefold() for ours, theirs in pairs):
                agreeing[file] = (found == path, len(pairs), found.parent.name == folder_hint)
        best = [file for file, rank in agreeing.items() if rank == max(agreeing.values())]
        if len(best) > 1:
            raise FastbirdError(f"{written!r} could be any of {some(best)}. Give its folder in the table.")
        return best[0] if best else None


def refuse_shared_matches(matches: Mapping[str, str | None], source: str) -> None:
    """`siteA/1.wav` and `siteB/1.wav` both fit a bare `1.wav`, and cannot both mean it."""
    claimed: dict[str, tuple[str, list[str]]] = {}
    for written, file in matches.items():
        if file is not None:
            folders = re.split(r"[/\\]", written.casefold())[-2::-1]
            rival, theirs = claimed.setdefault(file, (written, folders))
            if any(ours != other for ours, other in zip(folders, theirs, strict=False)):
                raise FastbirdError(
                    f"{rival} and {written} in {source} could both mean {file}. "
                    "Run on the folder above it, or remove the rows of other folders."
                )
