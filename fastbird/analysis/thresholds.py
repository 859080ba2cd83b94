"""A threshold for each species: finding those that reach a precision, and reading them back."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fastbird import metrics
from fastbird.analysis.truth import Aligned
from fastbird.errors import FastbirdError, some
from fastbird.files.tables import Table, read_table
from fastbird.labels.taxonomy import LABEL_COLUMNS, Names

log = logging.getLogger(__name__)

_COLUMNS = {
    "label": pl.String,
    "threshold": pl.Float32,
    "precision": pl.Float32,
    "recall": pl.Float32,
    "detections": pl.Int64,
    "positives": pl.Int64,
}


def find_thresholds(aligned: Aligned, classes: Sequence[str], precision: float) -> pl.DataFrame:
    """The lowest threshold at which each class reaches `precision`; null where none does."""
    rows: list[tuple] = []
    for number, name in enumerate(classes):
        truth, scores = aligned.of_class(number)
        levels, hits, detections = metrics.precision_curve(truth, scores)
        reached = np.flatnonzero((hits >= precision * detections - 1e-9) & (levels > 0))
        has_only_positives = truth.all() and not aligned.known[:, number].all()  # so any threshold looks perfect
        if not len(reached) or has_only_positives:
            rows.append((name, None, None, None, 0, len(levels)))
            continue
        at = reached[0]
        rows.append(
            (
                name,
                float(levels[at]),
                hits[at] / detections[at],
                hits[at] / len(levels),
                int(detections[at]),
                len(levels),
            )
        )
    return pl.DataFrame(rows, _COLUMNS, orient="row")


def read_thresholds(table: Table, names: Names) -> dict[str, float]:
    """Each class's threshold. A row with an empty cell gives none."""
    column = table.text("threshold", required=not table.find("threshold")).name
    table = Table(table.source, table.cells.drop_nulls(column))
    values = table.numbers(column)
    labels = table.text(*LABEL_COLUMNS)
    table.refuse(~values.is_between(0, 1), column, "must be from 0 to 1")
    classes = names.classes_of(labels)
    found = pl.DataFrame({"label": classes, "value": values})
    table.refuse(
        found.select(pl.col("value").n_unique().over("label") > 1).to_series() & classes.is_not_null(),
        labels.name,
        "has two thresholds",
    )
    if unknown := labels.filter(classes.is_null()).to_list():
        log.warning("Ignoring %d thresholds for labels that are not classes: %s", len(unknown), some(unknown))
    if classes.is_null().all():
        raise FastbirdError(f"{table.source} gives no class a threshold.")
    return dict(found.drop_nulls().iter_rows())


def thresholds_table(path: Path) -> Table:
    return read_table(path, (*LABEL_COLUMNS, "threshold"))
