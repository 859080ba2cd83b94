"""`evaluate`: compare a scores table with labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import polars as pl

from fastbird import labels, metrics
from fastbird.errors import FastbirdError
from fastbird.folders import PathLike
from fastbird.results.truth import by_file, by_window
from fastbird.scores import KEY_COLUMNS, checked_scores, read_scores
from fastbird.tables import from_frame, read_table


@dataclass(frozen=True)
class Evaluation:
    level: Literal["window", "file"]
    rows: int
    metrics: dict[str, float | None]
    by_class: pl.DataFrame  # label, positives, roc_auc, average_precision, padded_average_precision

    def summary(self) -> dict[str, Any]:
        present = int((self.by_class["positives"] > 0).sum())
        return {"level": self.level, "rows": self.rows, "classes_present": present} | self.metrics


def evaluate(
    scores: PathLike | pl.DataFrame,
    truth: PathLike | pl.DataFrame,
    *,
    threshold: float = 0.5,
    unlabelled: Literal["absent", "unchecked"] | None = None,
) -> Evaluation:
    """Metrics by window from timed labels, or by file from a metadata table.

    `threshold` is for row F1. `unlabelled` says what a window with no label is; by default it is unchecked
    in BirdCLEF's soundscape tables, which list windows, and absent in tables that list calls.
    """
    if not 0 <= threshold <= 1:
        raise FastbirdError(f"--threshold must be from 0 to 1, not {threshold}.")
    if unlabelled not in (None, "absent", "unchecked"):
        raise FastbirdError(f"--unlabelled must be absent or unchecked, not {unlabelled!r}.")
    frame = (
        checked_scores(scores, "the table") if isinstance(scores, pl.DataFrame) else read_scores(Path(scores))
    )
    if frame.is_empty():
        raise FastbirdError("The scores table has no rows.")
    classes = [name for name in frame.columns if name not in KEY_COLUMNS]
    table = (
        from_frame(truth)
        if isinstance(truth, pl.DataFrame)
        else read_table(Path(truth), labels.KNOWN_COLUMNS)
    )
    timed = labels.is_timed(table)
    aligned = by_window(frame, classes, table, unlabelled) if timed else by_file(frame, classes, table)
    by_class = metrics.by_class(*aligned)
    return Evaluation(
        level="window" if timed else "file",
        rows=len(aligned.truth),
        metrics=metrics.summary(*aligned, threshold, by_class),
        by_class=pl.DataFrame({"label": classes, "positives": aligned.truth.sum(axis=0)} | by_class),
    )
