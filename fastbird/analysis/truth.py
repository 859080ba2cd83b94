"""Lining up labels with the rows of a scores table."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from fastbird import metrics
from fastbird.analysis.review import with_their_windows
from fastbird.errors import FastbirdError, some
from fastbird.files.scores import KEY_COLUMNS, classes_of
from fastbird.labels.knowledge import Gaps, Knowledge, within_recordings
from fastbird.labels.matching import FileMatcher, match_files, renamed
from fastbird.labels.metadata import RecordingLabels
from fastbird.labels.taxonomy import class_numbers
from fastbird.labels.timed import TimedLabels

log = logging.getLogger(__name__)

ScoredFiles = Collection[str] | Mapping[str, Path]  # with their paths, where those are known


class Aligned(NamedTuple):
    truth: np.ndarray  # [rows, classes] bool
    known: np.ndarray  # [rows, classes] bool; the other cells count in no metric
    scores: np.ndarray  # [rows, classes]
    places: pl.DataFrame  # file, start, end, catalogue; by file, the times are null

    def where(self, rows: np.ndarray) -> "Aligned":
        if rows.all():
            return self
        truth, known, scores = (np.asfortranarray(part[rows]) for part in self[:3])
        return Aligned(truth, known, scores, self.places.filter(rows))

    def of_class(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        return metrics.of_class(self.truth, self.scores, self.known, number)


def by_file(scores: pl.DataFrame, labels: RecordingLabels, files: ScoredFiles) -> Aligned:
    """A file's score is its maximum over windows. A background species is neither a hit nor a false alarm."""
    classes = classes_of(scores)
    written = labels.rows["file"]
    found = FileMatcher(files).match(written, labels.source, labels.rows["present"].list.first())
    _report_unmatched(dict(zip(written, found, strict=True)), set(found), files, labels.source)
    rows = labels.rows.with_columns(file=pl.Series(found, dtype=pl.String)).drop_nulls("file")
    maxima = scores.drop("start", "end").group_by("file").max().join(rows, "file", "semi").sort("file")
    rows = rows.join(maxima.select("file").with_row_index("row"), "file")
    _report_strangers(pl.concat([rows["present"], rows["absent"]]).explode(), classes)

    def marked(column: str) -> np.ndarray:
        pairs = rows.select("row", column).explode(column)
        numbers = class_numbers(pairs[column], classes)
        marks = np.zeros((maxima.height, len(classes)), bool)
        marks[pairs["row"].to_numpy()[numbers >= 0], numbers[numbers >= 0]] = True
        return marks

    is_complete = np.zeros((maxima.height, 1), bool)
    is_complete[rows.filter("complete")["row"].to_numpy()] = True
    truth = marked("present")
    known = (is_complete & ~marked("background") & ~marked("unknown")) | truth | marked("absent")
    numbers = rows.group_by("file").agg(pl.col("catalogue").max())
    places = maxima.select("file", start=None, end=None).join(numbers, "file", maintain_order="left")
    return Aligned(truth, known, maxima.drop("file").to_numpy(), places).where(known.any(axis=1))


def by_window(scores: pl.DataFrame, timed: TimedLabels, gaps: Gaps | None, files: ScoredFiles) -> Aligned:
    """A window holds every label that it overlaps. One of which nothing is known is left out."""
    classes = classes_of(scores)
    found = match_files(timed.files, files, timed.source)
    # Only the user's word makes a file that no table mentions count as free of birds.
    _report_unmatched(found, set(found.values()), [] if gaps == "absent" else files, timed.source)
    lengths = scores.group_by("file").agg(seconds=pl.col("end").max()).sort("file")
    matched = renamed(timed.spans, found, files)
    spans = within_recordings(matched, dict(lengths.iter_rows()))
    if matched.height and not spans.height:
        raise FastbirdError(f"No label in {timed.source} lies at a time that has scores.")
    _report_strangers(spans["label"], classes)

    # All files on one axis, a second apart.
    origins = lengths.select("file", origin=(pl.col("seconds") + 1).cum_sum().shift(fill_value=0))
    on_axis = pl.col("start", "end") + pl.col("origin")
    windows = scores.select(KEY_COLUMNS).join(origins, "file", maintain_order="left").with_columns(on_axis)
    is_spoken_for = scores["file"].is_in([file for file in found.values() if file]).to_numpy() | (gaps == "absent")
    gaps_are_absent = is_spoken_for & ((gaps or timed.gaps) == "absent")
    knowledge = Knowledge(spans.join(origins, "file").with_columns(on_axis), classes)
    truth, known = knowledge.of(windows["start"].to_numpy(), windows["end"].to_numpy(), gaps_are_absent)

    counts = np.any(known, axis=1)
    if not counts.any():
        raise FastbirdError(f"{timed.source} says of no window what it holds, so none counts. See --gaps.")
    if left_out := int((is_spoken_for & ~counts).sum()):
        log.warning("Leaving out %d windows that are unchecked, or hold a box with no label", left_out)
    places = scores.select(*KEY_COLUMNS, catalogue=pl.lit(None, pl.String))
    return Aligned(truth, known, scores.drop(KEY_COLUMNS).to_numpy(), places).where(counts)


def by_clip(scores: pl.DataFrame, verdicts: pl.DataFrame) -> Aligned:
    """A row for each reviewed clip, in which only its own species is known."""
    classes = classes_of(scores)
    _report_strangers(verdicts["label"], classes)
    windows = scores.select(KEY_COLUMNS).with_row_index("row")
    rows = with_their_windows(verdicts.filter(pl.col("label").is_in(classes)), windows, ["file"])
    if rows.is_empty():
        raise FastbirdError("No sorted clip lies at a time that has scores.")
    known = np.zeros((rows.height, len(classes)), bool)
    known[np.arange(rows.height), class_numbers(rows["label"], classes)] = True
    places = rows.select(*KEY_COLUMNS, catalogue=pl.lit(None, pl.String))
    values = scores.drop(KEY_COLUMNS)[rows["row"]].to_numpy()
    return Aligned(known & rows["is_right"].to_numpy()[:, None], known, values, places)


def _report_unmatched(found: Mapping[str, str | None], matched: set, scored: Collection[str], source: str) -> None:
    if not matched - {None}:
        raise FastbirdError(f"{source} names none of the scored files; it has {some(found) or 'no rows'}.")
    if unscored := sorted(written for written, file in found.items() if file is None):
        log.warning("%d labelled files have no scores: %s", len(unscored), some(unscored))
    if unlisted := [file for file in scored if file not in matched]:
        log.warning("Leaving out %d scored files that the labels do not list: %s", len(unlisted), some(unlisted))


def _report_strangers(labels: pl.Series, classes: Sequence[str]) -> None:
    given = set(labels.drop_nulls())
    if given and not given & set(classes):
        raise FastbirdError(
            f"None of the labels ({some(sorted(given))}) is a class ({some(classes)}). --taxonomy can map names."
        )
    if unknown := sorted(given - set(classes)):
        log.warning("Ignoring %d labels that are not classes: %s", len(unknown), some(unknown))
