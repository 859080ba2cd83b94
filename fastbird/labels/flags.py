"""Yes, no and unsure as people write them, and the column in which a reviewer judges each row so."""

import re

import polars as pl

from fastbird.files.tables import Table
from fastbird.labels.knowledge import ABSENT, PRESENT, UNKNOWN

CONFIDENCE_COLUMNS = ("confidence", "score", "probability")
VERDICT_COLUMNS = (
    "valid", "correct", "is_correct", "verified", "validated", "confirmed", "verdict", "accepted", "true_positive",
    "present", "presence",
)  # fmt: skip
_VERDICT_OR_SPLIT_COLUMNS = ("validation", "is_valid")  # without a detector's scores, these mark a held-out set
_LIKE_A_VERDICT = r"valid|correct|verif|confirm|review|accept|reject|presen|absen|positive|wrong"

_YES = ["1", "1.0", "y", "yes", "t", "true", "tp", "ok", "correct", "valid", "positive", "present", "confirmed"]
_NO = [
    "0", "0.0", "-1", "n", "no", "f", "false", "fp", "wrong", "incorrect", "invalid", "negative", "absent", "rejected",
]  # fmt: skip
_UNSURE = [
    "?", "??", "???", "unsure", "uncertain", "maybe", "unknown", "unidentified", "unk", "noid", "n/a", "na", "nan",
]  # fmt: skip
_VERDICTS = dict.fromkeys(_YES, PRESENT) | dict.fromkeys(_NO, ABSENT) | dict.fromkeys(_UNSURE, UNKNOWN)


def flags_of(cells: pl.Series) -> pl.Series:
    """Each cell's verdict, or null where it is no such word."""
    return cells.str.to_lowercase().replace_strict(_VERDICTS, default=None, return_dtype=pl.String)


def holds_flags(cells: pl.Series) -> bool:
    verdicts = flags_of(cells.drop_nulls())
    return not verdicts.has_nulls() and bool((verdicts != UNKNOWN).any())


def is_unsure(labels: pl.Expr) -> pl.Expr:
    """For a label that says only that something calls."""
    return labels.str.to_lowercase().is_in(_UNSURE)


def has_scores(table: Table) -> bool:
    """Whether the rows are a detector's. People keep a Confidence of their own, such as "sure"."""
    return bool(table.text(*CONFIDENCE_COLUMNS, required=False).str.contains(r"^\d*[.,]?\d").any())


def find_verdict_column(table: Table, label_column: str | None) -> str | None:
    """Beside a person's own labels, one that is empty or holds initials judges nothing."""
    is_detectors = has_scores(table)
    usual_names = VERDICT_COLUMNS + (_VERDICT_OR_SPLIT_COLUMNS if is_detectors else ())
    named = [name for name in dict.fromkeys(map(table.find, usual_names)) if name and name != label_column]
    found = [name for name in named if flags_of(table.cells[name]).is_not_null().any()]
    for other in found[1:]:
        first, second = (flags_of(table.cells[name]) for name in (found[0], other))
        table.refuse((first != second).fill_null(False), other, f"must agree with {found[0]}, or be removed")
    if found or not is_detectors:
        return next(iter(found), None)
    for name in table.columns:
        if re.search(_LIKE_A_VERDICT, name.casefold()) and holds_flags(table.cells[name]):
            rule = "may or may not reject detections: name it Correct if it does, and Notes if not"
            table.refuse((flags_of(table.cells[name]) != PRESENT).fill_null(False), name, rule)
    return next(iter(named), None)
