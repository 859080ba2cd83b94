"""Detections in the forms that other tools open."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

import polars as pl

from fastbird.errors import FastbirdError


class Sheet(NamedTuple):
    name: str  # under the output folder
    parts: Iterable[pl.DataFrame]
    separator: str = ","
    header: bool = True


def _raven(found: pl.DataFrame) -> pl.DataFrame:
    """Raven's columns. `before` is the length of the files that come earlier in the table."""
    return found.select(
        **{
            "Selection": pl.col("number"),
            "View": pl.repeat("Spectrogram 1", pl.len()),
            "Channel": pl.repeat(1, pl.len()),
            "Begin Time (s)": (pl.col("before") + pl.col("start")).round(6),
            "End Time (s)": (pl.col("before") + pl.col("end")).round(6),
            "Low Freq (Hz)": pl.col("low_hz"),
            "High Freq (Hz)": pl.col("high_hz"),
            "Common Name": pl.col("common"),
            "Species Code": pl.col("label"),
            "Confidence": pl.col("score"),
            "Begin Path": pl.col("path"),
            "File Offset (s)": pl.col("start"),
            "Site": pl.col("site"),
            "Datetime": pl.col("datetime"),
        }
    )


def _audacity(found: pl.DataFrame) -> pl.DataFrame:
    return found.select("start", "end", "label")


def _birdnet(found: pl.DataFrame) -> pl.DataFrame:
    names = ("Start (s)", "End (s)", "Scientific name", "Common name", "Confidence", "File")
    ours = ("start", "end", "scientific", "common", "score", "path")
    return found.select(pl.col(column).alias(name) for column, name in zip(ours, names, strict=True))


# For each recording: the ending of its file's name, its rows, and their layout.
_FORMS: dict[str, tuple[str, Callable[[pl.DataFrame], pl.DataFrame], str, bool]] = {
    "raven": (".Table.1.selections.txt", _raven, "\t", True),
    "audacity": (".txt", _audacity, "\t", False),
    "birdnet": (".BirdNET.results.csv", _birdnet, ",", True),
}
Format = Literal["csv", "raven", "audacity", "birdnet"]


def sheets(format: str, batches: Iterable[pl.DataFrame], files: pl.DataFrame, combined: bool) -> Iterator[Sheet]:
    """The files of one format. `files` has file and scored_seconds, and each file's events lie in one of the `batches`.

    Those have file, start, end, label, score, scientific, common, site, datetime, path, low_hz and high_hz.
    """
    ending, rows, separator, header = _FORMS[format]
    if combined:
        earlier = files.select("file", before=pl.col("scored_seconds").cum_sum().shift(fill_value=0))
        placed = (found.join(earlier, "file", maintain_order="left") for found in _numbered(batches))
        yield Sheet(f"combined{ending}", map(rows, placed), separator)
        return
    stems = _stems(files["file"].to_list())
    for batch in batches:
        found = batch.with_columns(before=0.0, number=pl.int_range(1, pl.len() + 1).over("file"))
        for (file,), own in found.partition_by("file", as_dict=True).items():
            yield Sheet(stems.pop(str(file)) + ending, [rows(own)], separator, header)
    nothing = rows(found.clear())
    yield from (Sheet(stem + ending, [nothing], separator, header) for stem in stems.values())


def _numbered(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    first = 1
    for batch in batches:
        yield batch.with_row_index("number", first)
        first += batch.height


def _stems(files: Sequence[str]) -> dict[str, str]:
    """Names that mirror the input tree, stay inside the output folder, and keep the extension where two would clash."""
    parts = {file: re.split(r"[/\\]+", file.strip("/\\")) for file in files}
    inside = {file: PurePosixPath(*(part if part.strip(".") else "_" for part in parts[file])) for file in files}
    stems = pl.Series([str(path.with_suffix("")) for path in inside.values()])
    clashes = stems.str.to_lowercase().is_duplicated()
    names = {
        file: str(path) if clash else stem
        for (file, path), stem, clash in zip(inside.items(), stems, clashes, strict=True)
    }
    if len(set(names.values())) < len(names):
        raise FastbirdError("Two scored files would share one output name. Use --format csv.")
    return names
