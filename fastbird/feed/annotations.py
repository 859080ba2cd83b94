"""Side tables, placed on a pool's axis so that crops can look them up."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.feed.pool import Intervals, Pool
from fastbird.labels.taxonomy import class_numbers
from fastbird.scores import classes_of
from fastbird.shards.side_tables import SideTable

log = logging.getLogger(__name__)


class Annotations(NamedTuple):
    calls: Intervals | None = None  # values are [N] probabilities
    frames: Intervals | None = None  # [N] class numbers, where a secondary label is heard
    scores: Intervals | None = None  # [N, C], NaN for a class that the teacher does not know
    embeddings: Intervals | None = None  # [N, E]


def intervals_of(pool: Pool, parts: Mapping[int, tuple[pl.DataFrame, np.ndarray]]) -> Intervals:
    """From each set's rows of file, start and end, and their values."""
    placed = [
        (pool.placed(number, rows.select("file", "start", "end").with_row_index("row")), values)
        for number, (rows, values) in parts.items()
    ]
    starts, ends = (np.concatenate([rows[name].to_numpy() for rows, _ in placed]) for name in ("start", "end"))
    return Intervals(starts, ends, np.concatenate([values[rows["row"].to_numpy()] for rows, values in placed]))


def load_annotations(
    pool: Pool, tables: Sequence[tuple[int, SideTable]], classes: Sequence[str], frame_threshold: float | None
) -> Annotations:
    """`tables` come with the numbers of their sets."""
    parts: dict[str, dict[int, tuple[pl.DataFrame, np.ndarray]]] = {}
    for number, table in tables:
        rows = table.read()
        if table.name == "calls":
            values = rows["call"].to_numpy()
        elif table.name == "frames":
            rows = rows.filter(pl.col("score") >= frame_threshold)
            values = class_numbers(rows["label"], classes)
        elif table.name == "embeddings":
            values = rows["embedding"].to_numpy()
        else:
            values = _scores(rows, classes, table)
        parts.setdefault(table.name, {})[number] = rows, values
    if len({values.shape[1] for _, values in parts.get("embeddings", {}).values()}) > 1:
        raise FastbirdError("The shard sets' embeddings differ in size. Annotate them with one teacher.")
    return Annotations(**{name: intervals_of(pool, of_sets) for name, of_sets in parts.items()})


def _scores(rows: pl.DataFrame, classes: Sequence[str], table: SideTable) -> np.ndarray:
    known = set(classes_of(rows))
    if not known & set(classes):
        raise FastbirdError(f"{table.path} scores none of the classes ({some(classes)}). Annotate again.")
    if unknown := [name for name in classes if name not in known]:
        log.warning("%s has no scores for %d classes: %s", table.path, len(unknown), some(unknown))
    values = np.full((rows.height, len(classes)), np.nan, np.float16)
    for at, name in enumerate(classes):
        if name in known:
            values[:, at] = rows[name].to_numpy()
    return values
