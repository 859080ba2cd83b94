"""`evaluate`: compare a scores table, or BirdNET's results, with labels."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import Field

from fastbird import metrics
from fastbird.analysis.clips import audio_paths
from fastbird.analysis.thresholds import find_thresholds
from fastbird.analysis.truth import by_file, by_window
from fastbird.audio.reader import expected_seconds
from fastbird.errors import FastbirdError
from fastbird.files.folders import PathLike
from fastbird.files.outputs import writing
from fastbird.files.scores import classes_of, ledger_path, scores_of
from fastbird.files.tables import Table, from_frame, write_table
from fastbird.labels import birdnet
from fastbird.labels.matching import match_files
from fastbird.labels.metadata import NO_BIRD, read_metadata
from fastbird.labels.taxonomy import Names, Taxon, merged, read_taxonomy, taxa_of
from fastbird.labels.timed import Gaps, TimedLabels, is_timed, read_label_table, read_timed, timed_labels
from fastbird.options import checks_options


@dataclass(frozen=True)
class Evaluation:
    level: Literal["window", "file"]
    rows: int
    metrics: dict[str, float | None]
    by_class: pl.DataFrame  # label, positives, roc_auc, average_precision, padded_average_precision
    thresholds: pl.DataFrame  # label, threshold, precision, recall, detections, positives

    def summary(self) -> dict[str, Any]:
        present = int((self.by_class["positives"] > 0).sum())
        return {"level": self.level, "rows": self.rows, "classes_present": present} | self.metrics


@checks_options()
def evaluate(
    scores: PathLike | pl.DataFrame,
    truth: PathLike | pl.DataFrame,
    *,
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5,
    gaps: Gaps | None = None,
    label_column: str | None = None,
    taxonomy: PathLike | None = None,
    thresholds: PathLike | None = None,
    precision: Annotated[float, Field(gt=0, le=1)] = 0.9,
    report: PathLike | None = None,
    audio: PathLike | None = None,
) -> Evaluation:
    """Metrics by window from timed labels, or by file from a metadata table.

    `threshold` is for row F1. `gaps` says what a window with no label is; by default it is unchecked in
    BirdCLEF's soundscape tables, which list windows, and absent in tables that list calls. `thresholds` names a
    CSV to write, of each class's threshold for `precision`, and `report` an HTML page. `audio` is the scored
    folder, where the ledger does not say.
    """
    _require_apart([scores, truth, taxonomy], [report, thresholds])
    table = None
    if isinstance(truth, pl.DataFrame) or not Path(truth).is_dir():
        table = from_frame(truth) if isinstance(truth, pl.DataFrame) else read_label_table(Path(truth))
    source = table.source if table else str(truth)
    known = read_taxonomy(Path(taxonomy)) if taxonomy else {}

    def labels(names: Names) -> TimedLabels | pl.DataFrame:
        if table is None:
            return read_timed(Path(truth), names, label_column)  # type: ignore[arg-type]
        return timed_labels(table, names, label_column) if is_timed(table) else _primary_labels(table, names)

    if isinstance(scores, pl.DataFrame) or not birdnet.is_results(Path(scores)):
        frame = scores_of(scores)
        given = labels(Names(merged(classes_of(frame), known)))
    else:
        given = labels(Names(known))
        frame = _from_birdnet(
            Path(scores), given, (taxa_of(table) if table and not is_timed(table) else {}) | known, audio
        )
    classes = classes_of(frame)
    timed = isinstance(given, TimedLabels)
    with ExitStack() as stack:
        page, listing = (path and stack.enter_context(writing(Path(path))) for path in (report, thresholds))
        aligned = by_window(frame, given, gaps) if isinstance(given, TimedLabels) else by_file(frame, given, source)
        by_class = metrics.by_class(aligned.truth, aligned.scores)
        result = Evaluation(
            level="window" if timed else "file",
            rows=len(aligned.truth),
            metrics=metrics.summary(aligned.truth, aligned.scores, threshold, by_class),
            by_class=pl.DataFrame(
                {"label": classes, "positives": aligned.truth.sum(axis=0)} | by_class,
                schema_overrides=dict.fromkeys(by_class, pl.Float64),
            ),
            thresholds=find_thresholds(aligned, classes, precision),
        )
        if isinstance(listing, Path):
            write_table(result.thresholds, listing)
        if isinstance(page, Path):
            from fastbird.analysis.report import render

            paths = audio_paths(frame["file"].unique(), scores, audio)
            page.write_text(render(result, aligned, frame, paths, known, precision), "utf-8")
    return result


def _require_apart(inputs: list[PathLike | pl.DataFrame | None], outputs: list[PathLike | None]) -> None:
    """An input that fastbird wrote would otherwise count as its own to replace."""
    read = [Path(path) for path in inputs if isinstance(path, str | os.PathLike)]
    taken = {path.resolve() for path in (*read, *(ledger_path(path) for path in read if path.name))}
    for output in filter(None, outputs):
        if Path(output).resolve() in taken:
            raise FastbirdError(f"--report and --thresholds write files, and {output} is in use. Name a new one.")
        taken.add(Path(output).resolve())


def _primary_labels(table: Table, names: Names) -> pl.DataFrame:
    rows = read_metadata(table)
    labels = names.resolved(rows["primary"])
    return rows.select("file", label=pl.when(labels.str.to_lowercase() != NO_BIRD).then(labels))


def _from_birdnet(
    path: Path, truth: TimedLabels | pl.DataFrame, known: dict[str, Taxon], audio: PathLike | None
) -> pl.DataFrame:
    """Its classes are the labels' own, so that a species which it never reports counts against it."""
    spans = truth.spans if isinstance(truth, TimedLabels) else truth.with_columns(end=0.0)
    classes = spans["label"].drop_nulls().unique().sort().to_list()
    results = birdnet.read_results(path, Names(merged(classes, known)))
    if results.spans.height and not results.spans["label"].is_in(classes).any():
        raise FastbirdError(f"No species in {path} is among the labels. Give --taxonomy, so that names map.")
    # Results do not say how long a file is. Without the audio, it ends with its last label or detection.
    seconds = dict.fromkeys(results.files, 0.0)
    labelled = match_files(spans["file"], results.files, "the labels")
    for written, end in spans.group_by("file").agg(pl.col("end").max()).iter_rows():
        if file := labelled[written]:
            seconds[file] = max(seconds[file], end)
    seconds |= {file: expected_seconds(found) for file, found in audio_paths(results.files, None, audio).items()}
    return birdnet.as_scores(results.spans, seconds, classes)
