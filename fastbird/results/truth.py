"""Lining up labels with the rows of a scores table."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fastbird import labels
from fastbird.errors import FastbirdError, some
from fastbird.tables import Table

log = logging.getLogger(__name__)

_TOUCHING_SECONDS = 1e-3  # an overlap this small is rounding


class Aligned(NamedTuple):
    truth: np.ndarray  # [rows, classes] bool
    scores: np.ndarray  # [rows, classes]


def by_file(scores: pl.DataFrame, classes: Sequence[str], table: Table) -> Aligned:
    """A file's score is its maximum over windows, and its truth is its primary label."""
    rows = labels.metadata(table).select("file", label="primary")
    rows = _with_scored_files(rows, scores, table.source, folder_hints=True)
    rows = rows.with_columns(pl.when(pl.col("label").str.to_lowercase() != labels.NO_BIRD).then("label"))
    maxima = scores.drop("start", "end").group_by("file").max().join(rows, "file", "semi").sort("file")
    placed = rows.join(maxima.select("file").with_row_index("row"), "file")
    numbers = _class_numbers(placed["label"], classes)
    truth = np.zeros((maxima.height, len(classes)), bool)
    truth[placed["row"].to_numpy()[numbers >= 0], numbers[numbers >= 0]] = True
    return Aligned(truth, maxima.drop("file").to_numpy())


def by_window(scores: pl.DataFrame, classes: Sequence[str], table: Table, unlabelled: str | None) -> Aligned:
    """A window holds every label that it overlaps."""
    timed = labels.timed_labels(table)
    spans = _with_scored_files(timed.spans, scores, table.source)
    spans = spans.with_columns(number=pl.Series(_class_numbers(spans["label"], classes)))
    rows_of = dict(scores.select("file").with_row_index("row").group_by("file").agg("row").iter_rows())
    starts, ends = scores["start"].to_numpy(), scores["end"].to_numpy()

    truth = np.zeros((scores.height, len(classes)), bool)
    in_labelled_file, in_span = np.zeros(scores.height, bool), np.zeros(scores.height, bool)
    beyond = 0
    for (file,), of_file in spans.group_by("file"):
        rows = np.array(rows_of[file])
        rows = rows[np.argsort(starts[rows], kind="stable")]
        in_labelled_file[rows] = True
        begin = of_file["start"].to_numpy() + _TOUCHING_SECONDS
        end = np.maximum(of_file["end"].to_numpy() - _TOUCHING_SECONDS, begin)  # equal times mark a point
        firsts = np.searchsorted(np.maximum.accumulate(ends[rows]), begin, "right")
        lasts = np.searchsorted(starts[rows], end, "right")
        beyond += int((firsts >= lasts).sum())
        for first, last, number in zip(firsts, lasts, of_file["number"], strict=True):
            in_span[rows[first:last]] = True
            if number >= 0:
                truth[rows[first:last], number] = True
    if beyond:
        log.warning("%d labels lie at times that have no scores", beyond)

    unchecked = unlabelled == "unchecked" if unlabelled else timed.lists_checked_windows
    counted = in_span if unchecked else in_labelled_file
    if skipped := int((in_labelled_file & ~counted).sum()):
        log.warning(
            "Leaving out %d windows with no row in the labels; --unlabelled absent counts them", skipped
        )
    if not in_span.any():
        raise FastbirdError(f"No label in {table.source} lies at a time that has scores.")
    return Aligned(truth[counted], scores.drop("file", "start", "end").filter(counted).to_numpy())


def _with_scored_files(
    rows: pl.DataFrame, scores: pl.DataFrame, source: str, folder_hints: bool = False
) -> pl.DataFrame:
    """The label rows whose file has scores, with `file` spelt as the scores spell it."""
    scored = scores["file"].unique(maintain_order=True)
    matcher = labels.FileMatcher(scored)
    keys = rows.select("file", pl.col("label") if folder_hints else pl.lit(None).alias("label")).rows()
    found = {key: matcher.find(*key) for key in dict.fromkeys(keys)}
    matched = set(found.values()) - {None}
    if not matched:
        raise FastbirdError(f"{source} names none of the scored files, such as {scored[0]}.")
    labels.refuse_shared_matches({written: file for (written, _), file in found.items()}, source)
    if unscored := sorted({written for (written, _), file in found.items() if file is None}):
        log.warning("%d labelled files have no scores: %s", len(unscored), some(unscored))
    if unlisted := [file for file in scored if file not in matched]:
        log.warning(
            "Leaving out %d scored files that the labels do not list: %s", len(unlisted), some(unlisted)
        )
    return rows.with_columns(pl.Series("file", [found[key] for key in keys], pl.String)).drop_nulls("file")


def _class_numbers(names: pl.Series, classes: Sequence[str]) -> np.ndarray:
    """-1 for no bird, and for a label that is not a class."""
    given = set(names.drop_nulls())
    if given and not given & set(classes):
        raise FastbirdError(f"None of the labels ({some(sorted(given))}) is a class ({some(classes)}).")
    if unknown := sorted(given - set(classes)):
        log.warning("Ignoring %d labels that are not classes: %s", len(unknown), some(unknown))
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(name, -1) for name in names], np.int64)
