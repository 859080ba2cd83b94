"""Which windows are detections, and which of those are one event."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.analysis.thresholds import read_thresholds, thresholds_table
from fastbird.errors import FastbirdError, some
from fastbird.files.folders import PathLike
from fastbird.files.scores import KEY_COLUMNS
from fastbird.files.tables import from_frame
from fastbird.labels.knowledge import TOUCHING_SECONDS
from fastbird.labels.species_list import chosen_species
from fastbird.labels.taxonomy import Names, Taxonomy

log = logging.getLogger(__name__)

Threshold = float | PathLike | pl.DataFrame


def cutoffs_for(threshold: Threshold, species: PathLike | Iterable[str] | None, known: Taxonomy) -> dict[str, float]:
    """The species to look for, each with its threshold."""
    wanted = chosen_species(species, known)
    if isinstance(threshold, int | float):
        if not 0 <= threshold <= 1:
            raise FastbirdError(f"--threshold must be from 0 to 1, or a file; not {threshold}.")
        return dict.fromkeys(wanted, threshold)
    table = from_frame(threshold) if isinstance(threshold, pl.DataFrame) else thresholds_table(Path(threshold))
    given = read_thresholds(table, Names(known))
    if without := [name for name in wanted if name not in given]:
        if without == wanted:
            raise FastbirdError(f"{table.source} has no threshold for {some(without)}.")
        log.warning("%d species have no threshold, and are not looked for: %s", len(without), some(without))
    return {name: given[name] for name in wanted if name in given}


def detected_windows(scores: pl.DataFrame, cutoffs: Mapping[str, float]) -> pl.DataFrame:
    """file, start, end, label and score; and `begins`, for the first of a species' windows that touch or overlap.

    They are sorted by species, file and start. Files and labels are enums, in the order that they were given in.
    """
    files = pl.Enum(scores["file"].unique(maintain_order=True))
    keys = scores.select(KEY_COLUMNS).cast({"file": files}).with_row_index().sort("file", "start")
    order = keys["index"].to_numpy()
    rows = []
    values = []
    for label, level in cutoffs.items():
        column = scores[label].to_numpy()[order]
        rows.append(np.flatnonzero((column >= np.float32(level)) & (column > 0)))
        values.append(column[rows[-1]])
    windows = keys.drop("index")[np.concatenate(rows)].with_columns(
        label=_labels(list(cutoffs), [len(each) for each in rows]), score=np.concatenate(values)
    )
    is_alike = (pl.col("file") == pl.col("file").shift()) & (pl.col("label") == pl.col("label").shift())
    continues = is_alike & (pl.col("start") <= pl.col("end").shift() + TOUCHING_SECONDS)
    return windows.with_columns(begins=~continues.fill_null(False))


def as_events(windows: pl.DataFrame) -> pl.DataFrame:
    """Each run of windows as one row, with its highest score."""
    firsts = windows["begins"].arg_true().to_numpy().astype(np.int64)
    greatest = {name: np.maximum.reduceat(windows[name].to_numpy(), firsts) for name in ("end", "score")}
    return windows[firsts].with_columns(**greatest)


def _labels(names: Sequence[str], counts: Sequence[int]) -> pl.Series:
    return pl.Series(names, dtype=pl.Enum(names)).gather(np.repeat(np.arange(len(names)), counts))
