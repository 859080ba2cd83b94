"""What timed labels say of each window and class: present, absent or unknown. Training and `evaluate` both ask here."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from fastbird.errors import some
from fastbird.intervals import Intervals, union
from fastbird.labels.taxonomy import NO_BIRD, class_numbers

log = logging.getLogger(__name__)

Gaps = Literal["absent", "unchecked"]  # what a stretch with no label is

PRESENT = "present"
ABSENT = "absent"
UNKNOWN = "unknown"

TOUCHING_SECONDS = 1e-3  # an overlap this small is rounding
_INSTANT = 1e-6  # the length of a label that marks a point
_OVERHANG_SECONDS = 0.5  # by which a box may be drawn past its file's end without a word

SPANS = pl.Schema(
    {
        "file": pl.String(),
        "start": pl.Float64(),
        "end": pl.Float64(),
        "label": pl.String(),  # null for a verdict on every class
        "verdict": pl.String(),
        "complete": pl.Boolean(),  # whether every class that is not marked here is absent
        "low_hz": pl.Float64(),
        "high_hz": pl.Float64(),
    }
)


def plain_verdicts() -> dict[str, pl.Expr]:
    """What a row means that has only a label: that bird and no other, or with none, no bird."""
    verdict = pl.when(pl.col("label").is_null()).then(pl.lit(ABSENT)).otherwise(pl.lit(PRESENT))
    return {"verdict": verdict, "complete": pl.lit(True)}


class Known(NamedTuple):
    present: np.ndarray  # [windows, classes] bool
    known: np.ndarray  # the same shape; where it is true and `present` is not, the class is absent


class Knowledge:
    """Spans on one axis of seconds, along which the caller has laid its recordings."""

    def __init__(self, spans: pl.DataFrame, classes: Sequence[str]) -> None:
        self._classes = len(classes)
        spans = spans.with_columns(number=pl.Series(class_numbers(spans["label"], classes)))
        is_class = pl.col("number") >= 0
        self._present = _cores(spans.filter(is_class, verdict=PRESENT))
        self._unknown = _cores(spans.filter(is_class | pl.col("label").is_null(), verdict=UNKNOWN))
        self._checked_for_all = _merged(spans.filter("complete"))
        absent = spans.filter(is_class, verdict=ABSENT).group_by("number")
        self._checked_for_one = {number: _merged(of_class) for (number,), of_class in absent}

    def of(self, starts: np.ndarray, ends: np.ndarray, gaps_are_absent: np.ndarray | bool) -> Known:
        """A class is present wherever its label overlaps, and absent only in a window that was checked for it."""
        shape = len(starts), self._classes
        known = np.empty(shape, bool, order="F")
        known[:] = (gaps_are_absent | _is_checked(self._checked_for_all, starts, ends))[:, None]

        window, span, _ = self._unknown.overlaps(starts, ends)
        numbers = self._unknown.values[span]
        known[window[numbers < 0]] = False
        known[window[numbers >= 0], numbers[numbers >= 0]] = False
        for number, checked in self._checked_for_one.items():
            known[_is_checked(checked, starts, ends), number] = True

        present = np.zeros(shape, bool, order="F")
        window, span, _ = self._present.overlaps(starts, ends)
        present[window, self._present.values[span]] = True
        known |= present
        return Known(present, known)


def label_columns(truth: Known, classes: Sequence[str]) -> pl.DataFrame:
    """`label`, `absent` and `unknown`, as a timed table holds them. A row lists the shorter of the last two."""
    names = np.array(classes)
    rows: list[tuple] = []
    for present, known in zip(*truth, strict=True):
        absent = known & ~present
        label = ";".join(names[present])
        if absent.any() and absent.sum() <= (~known).sum():
            rows.append((label or None, ";".join(names[absent]), None))
        else:
            rows.append((label or (NO_BIRD if absent.any() else None), None, ";".join(names[~known]) or None))
    return pl.DataFrame(rows, dict.fromkeys(["label", "absent", "unknown"], pl.String), orient="row")


def _cores(spans: pl.DataFrame) -> Intervals:
    """The spans without their edges, so that a window which only touches one does not hold it."""
    starts, ends = (spans[name].to_numpy() for name in ("start", "end"))
    middles = (starts + ends) / 2
    first = np.minimum(starts + TOUCHING_SECONDS, middles)
    last = np.maximum(ends - TOUCHING_SECONDS, middles) + _INSTANT
    return Intervals(first, last, spans["number"].to_numpy())


def _merged(spans: pl.DataFrame) -> Intervals:
    return union(spans["start"].to_numpy(), spans["end"].to_numpy(), TOUCHING_SECONDS)


def _is_checked(stretches: Intervals, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Whether each window lies in a stretch, or holds a whole one that fills most of it: 3 s reviewed, of 5."""
    window, stretch, shared = stretches.overlaps(starts, ends)
    length = (ends - starts)[window]
    shorter = np.minimum(length, (stretches.ends - stretches.starts)[stretch])
    checked = np.zeros(len(starts), bool)
    checked[window[(shared >= shorter - 2 * TOUCHING_SECONDS) & (2 * shared > length)]] = True
    return checked


def within_recordings(spans: pl.DataFrame, seconds: Mapping[str, float]) -> pl.DataFrame:
    """The spans, cut to their recordings' `seconds`. A box that runs on into its `end_file` goes on there."""
    length = pl.col("file").replace_strict(seconds, default=None, return_dtype=pl.Float64)
    runs_on = (
        pl.col("end_file").ne_missing(pl.col("file")) & pl.col("end_file").is_not_null() & (pl.col("end") > length)
    )
    rests = spans.filter(runs_on).with_columns(file="end_file", start=0.0, end=pl.col("end") - length)
    spans = pl.concat([spans.with_columns(end=pl.when(runs_on).then(length).otherwise("end")), rests])
    spans = spans.filter(length.is_not_null())
    if files := spans.filter(pl.col("start") >= length)["file"].to_list():
        log.warning("Ignoring %d labels past the end of: %s", len(files), some(dict.fromkeys(files)))
    spans = spans.filter(pl.col("start") < length)
    if files := spans.filter(pl.col("end") > length + _OVERHANG_SECONDS)["file"].to_list():
        log.warning("Cutting %d labels that run past the end of: %s", len(files), some(dict.fromkeys(files)))
    return spans.with_columns(end=pl.min_horizontal("end", length)).select(SPANS.names())


def boxes_outside(spans: pl.DataFrame, low_hz: float, high_hz: float) -> pl.DataFrame:
    """The calls that a band does not hold: their middle lies outside it. A box over most of the band says nothing."""
    low, high = pl.col("low_hz"), pl.col("high_hz")
    shared = pl.min_horizontal(high, high_hz) - pl.max_horizontal(low, low_hz)
    is_outside = ~((low + high) / 2).is_between(low_hz, high_hz) & (shared < (high_hz - low_hz) / 2)
    return spans.filter(is_outside, high > low, verdict=PRESENT).drop_nulls("label")
