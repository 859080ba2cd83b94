"""Lining up labels with the rows of a scores table."""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.scores import KEY_COLUMNS, classes_of
from fastbird.intervals import Intervals
from fastbird.labels.matching import FileMatcher, match_files, refuse_shared_matches
from fastbird.labels.taxonomy import class_numbers
from fastbird.labels.timed import TOUCHING_SECONDS, Gaps, TimedLabels

log = logging.getLogger(__name__)


class Aligned(NamedTuple):
    truth: np.ndarray  # [rows, classes] bool
    scores: np.ndarray  # [rows, classes]
    places: pl.DataFrame  # file, start, end; by file, the times are null


def by_file(scores: pl.DataFrame, rows: pl.DataFrame, source: str) -> Aligned:
    """A file's score is its maximum over windows. `rows` has file and label."""
    classes = classes_of(scores)
    scored = scores["file"].unique(maintain_order=True)
    matcher = FileMatcher(scored)
    found = [(written, matcher.find(written, label)) for written, label in rows.iter_rows()]
    refuse_shared_matches(dict(found), source)
    _report_unmatched(found, scored, source)
    rows = rows.with_columns(pl.Series("file", [file for _, file in found], pl.String)).drop_nulls("file")
    maxima = scores.drop("start", "end").group_by("file").max().join(rows, "file", "semi").sort("file")
    placed = rows.join(maxima.select("file").with_row_index("row"), "file")
    numbers = _known_numbers(placed["label"], classes)
    truth = np.zeros((maxima.height, len(classes)), bool)
    truth[placed["row"].to_numpy()[numbers >= 0], numbers[numbers >= 0]] = True
    return Aligned(truth, maxima.drop("file").to_numpy(), maxima.select("file", start=None, end=None))


def by_window(scores: pl.DataFrame, timed: TimedLabels, gaps: Gaps | None) -> Aligned:
    """A window holds every label that it overlaps."""
    classes = classes_of(scores)
    scored = scores["file"].unique(maintain_order=True)
    found = match_files(timed.files, scored, timed.source)
    # Only the user's word makes a file that no table mentions count as free of birds.
    _report_unmatched(found.items(), [] if gaps == "absent" else scored, timed.source)
    spans = timed.spans.with_columns(pl.col("file").replace_strict(found, return_dtype=pl.String)).drop_nulls("file")
    spans = spans.with_columns(number=pl.Series(_known_numbers(spans["label"], classes)))
    rows_of = {
        file: rows["row"].to_numpy() for (file,), rows in scores.select("file").with_row_index("row").group_by("file")
    }
    starts = scores["start"].to_numpy()
    ends = scores["end"].to_numpy()

    truth = np.zeros((scores.height, len(classes)), bool, order="F")
    in_span = np.zeros(scores.height, bool)
    beyond = 0
    for (file,), of_file in spans.group_by("file"):
        rows = rows_of[file]
        windows = Intervals(starts[rows], ends[rows], rows)
        begin = of_file["start"].to_numpy() + TOUCHING_SECONDS
        end = np.maximum(of_file["end"].to_numpy() - TOUCHING_SECONDS, begin) + 1e-9  # equal times mark a point
        span, window, _ = windows.overlaps(begin, end)
        beyond += of_file.height - len(np.unique(span))
        hit_rows = windows.values[window]
        numbers = of_file["number"].to_numpy()[span]
        in_span[hit_rows] = True
        truth[hit_rows[numbers >= 0], numbers[numbers >= 0]] = True
    if beyond and beyond == spans.height:
        raise FastbirdError(f"No label in {timed.source} lies at a time that has scores.")
    if beyond:
        log.warning("%d labels lie at times that have no scores", beyond)

    spoken_for = scores["file"].is_in([file for file in found.values() if file]).to_numpy() | (gaps == "absent")
    counted = in_span if (gaps or timed.gaps) == "unchecked" else spoken_for
    if not counted.any():
        raise FastbirdError(f"{timed.source} has no labels, and gaps are unchecked, so no window counts.")
    if skipped := int((spoken_for & ~counted).sum()):
        log.warning("Leaving out %d windows with no row in the labels; --gaps absent counts them", skipped)
    if not counted.all():
        truth = np.asfortranarray(truth[counted])
        scores = scores.filter(counted)
    return Aligned(truth, scores.drop(KEY_COLUMNS).to_numpy(), scores.select(KEY_COLUMNS))


def _report_unmatched(found: Iterable[tuple[str, str | None]], scored: Collection[str], source: str) -> None:
    pairs = list(found)
    if not (matched := {file for _, file in pairs if file}):
        raise FastbirdError(
            f"{source} names none of the scored files; it has {some(name for name, _ in pairs) or 'no rows'}."
        )
    if unscored := sorted({written for written, file in pairs if file is None}):
        log.warning("%d labelled files have no scores: %s", len(unscored), some(unscored))
    if unlisted := [file for file in scored if file not in matched]:
        log.warning("Leaving out %d scored files that the labels do not list: %s", len(unlisted), some(unlisted))


def _known_numbers(names: pl.Series, classes: Sequence[str]) -> np.ndarray:
    given = set(names.drop_nulls())
    if given and not given & set(classes):
        raise FastbirdError(
            f"None of the labels ({some(sorted(given))}) is a class ({some(classes)}). --taxonomy can map names."
        )
    if unknown := sorted(given - set(classes)):
        log.warning("Ignoring %d labels that are not classes: %s", len(unknown), some(unknown))
    return class_numbers(names, classes)
