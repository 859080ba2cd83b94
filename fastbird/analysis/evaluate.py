"""`evaluate`: compare a scores table, or BirdNET's results, with labels."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import Field

from fastbird import metrics
from fastbird.analysis.clips import ScoredAudio, scored_audio
from fastbird.analysis.leaks import trained_on
from fastbird.analysis.review import read_verdicts
from fastbird.analysis.runs import pooled_out_of_fold
from fastbird.analysis.season import Season
from fastbird.analysis.thresholds import find_thresholds
from fastbird.analysis.truth import Aligned, ScoredFiles, by_clip, by_file, by_window
from fastbird.audio.reader import expected_seconds
from fastbird.errors import FastbirdError, some
from fastbird.files.finding import list_audio
from fastbird.files.folders import PathLike, as_list
from fastbird.files.ledger import ledger_path, shortfalls
from fastbird.files.outputs import writing
from fastbird.files.parts import tables_of
from fastbird.files.scores import classes_of
from fastbird.files.tables import write_table
from fastbird.labels import birdnet
from fastbird.labels.folder_names import is_review
from fastbird.labels.knowledge import PRESENT, Gaps
from fastbird.labels.matching import match_files, renamed
from fastbird.labels.metadata import RecordingLabels
from fastbird.labels.reading import announce, read_labels
from fastbird.labels.taxonomy import Names, Taxon, merged, read_taxonomy
from fastbird.labels.timed import TimedLabels
from fastbird.options import checks_options

log = logging.getLogger(__name__)

Labels = TimedLabels | RecordingLabels | pl.DataFrame  # the last are verdicts on clips
_ACROSS_CLASSES = ("lrap", "top1", "row_f1")  # which a verdict on one class says nothing of


@dataclass(frozen=True)
class Evaluation:
    level: Literal["window", "file", "clip"]
    rows: int
    metrics: dict[str, float | None]
    by_class: pl.DataFrame  # label, positives, roc_auc, average_precision, padded_average_precision
    thresholds: pl.DataFrame  # label and threshold, with the figures behind it
    trained_on: list[str]  # labelled files that the model trained on, which are left out unless they were to be kept
    partial: list[str]  # from the ledger, as is the next
    skipped: list[str]

    def summary(self) -> dict[str, Any]:
        present = int((self.by_class["positives"] > 0).sum())
        files = {"trained_on": self.trained_on, "partial": self.partial, "skipped": self.skipped}
        return {"level": self.level, "rows": self.rows, "classes_present": present} | self.metrics | files


@checks_options()
def evaluate(
    scores: PathLike | pl.DataFrame | Sequence[PathLike],
    truth: PathLike | pl.DataFrame | None = None,
    *,
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5,
    gaps: Gaps | None = None,
    label_column: str | None = None,
    taxonomy: PathLike | None = None,
    thresholds: PathLike | None = None,
    precision: Annotated[float, Field(gt=0, le=1)] = 0.9,
    report: PathLike | None = None,
    audio: PathLike | None = None,
    keep_trained: bool = False,
) -> Evaluation:
    """Metrics by window from timed labels, by file from a metadata table, or by clip from a sorted review folder.

    With no `truth`, `scores` are runs, whose out-of-fold scores are pooled.

    `threshold` is for errors. `gaps` says what a window with no label is; by default it is absent in tables that
    list calls, and unchecked in those that list windows or judge detections. `thresholds` names a CSV to write, of
    each class's threshold for `precision`, which for clips is the probability of being right. `report` names an HTML
    page. `audio` is the scored folder, where the ledger does not say.

    Audio that the model trained on is left out, unless `keep_trained`.
    """
    given = [] if isinstance(scores, pl.DataFrame) else as_list(scores)
    has_own_labels = truth is None
    if truth is None and given and all(Path(path).is_dir() for path in given):
        scores, truth = pooled_out_of_fold(given)
    if truth is None:
        raise FastbirdError("Give the labels with --truth.")
    given = list(tables_of(given))
    _require_apart([*given, truth, taxonomy], [report, thresholds])
    known = read_taxonomy(Path(taxonomy)) if taxonomy else {}
    truth = truth if isinstance(truth, pl.DataFrame) else Path(truth)
    labels: Labels
    if len(given) == 1 and not has_own_labels and birdnet.is_results(Path(given[0])):
        labels = read_labels(truth, Names(known), label_column)
        season = Season(frame := _from_birdnet(Path(given[0]), labels, known, audio))
    elif isinstance(truth, Path) and is_review(truth):
        season = Season(scores)
        labels, frame = _reviewed(truth, season, known, precision)
    else:
        season = Season(scores)
        frame = _in_names_of(known, pl.concat(season.batches(), rechunk=False))
        labels = read_labels(truth, Names(merged(classes_of(frame), known)), label_column)
    if not (has_own_labels or isinstance(labels, pl.DataFrame)):
        announce(labels, gaps)
    sounds = scored_audio(season.scored_files, audio)

    with ExitStack() as stack:
        page, listing = (path and stack.enter_context(writing(Path(path))) for path in (report, thresholds))
        aligned = _aligned(frame, labels, gaps, sounds)
        aligned, leaked = _without_training_audio(aligned, frame, season.tables, sounds, keep_trained)
        classes = classes_of(frame)
        by_class = metrics.by_class(aligned.truth, aligned.scores, aligned.known)
        figures = metrics.summary(aligned.truth, aligned.scores, aligned.known, threshold, by_class)
        is_by_clip = isinstance(labels, pl.DataFrame)
        result = Evaluation(
            level="clip" if is_by_clip else "window" if isinstance(labels, TimedLabels) else "file",
            rows=len(aligned.truth),
            metrics=figures | dict.fromkeys(_ACROSS_CLASSES if is_by_clip else ()),
            by_class=pl.DataFrame(
                {"label": classes, "positives": aligned.truth.sum(axis=0)} | by_class,
                schema_overrides=dict.fromkeys(by_class, pl.Float64),
            ),
            thresholds=_thresholds(aligned, classes, precision, is_by_clip),
            trained_on=leaked,
            **shortfalls(season.ledger),
        )
        if isinstance(listing, Path):
            write_table(result.thresholds, listing)
        if isinstance(page, Path):
            from fastbird.analysis.report import Evidence, render

            evidence = Evidence(sounds, season.model, _boxes(labels, _files(frame, sounds)))
            page.write_text(render(result, aligned, frame, evidence, known, threshold, precision), "utf-8")
    return result


def _reviewed(
    folder: Path, season: Season, known: dict[str, Taxon], probability: float
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The verdicts, and the scores of the files that they are about."""
    if probability == 1:
        raise FastbirdError("No regression reaches a probability of 1. Give a lower --probability.")
    verdicts = read_verdicts(folder, merged(season.classes, known), season.scored_files)
    if verdicts.is_empty():
        raise FastbirdError(f"{folder} has no clip of the scored files in a Positive or Negative folder. Sort some.")
    return verdicts, pl.concat(batch.join(verdicts, "file", "semi") for batch in season.batches())


def _thresholds(aligned: Aligned, classes: list[str], precision: float, is_by_clip: bool) -> pl.DataFrame:
    if not is_by_clip:
        return find_thresholds(aligned, classes, precision)
    from fastbird.analysis.calibration import calibrated_thresholds  # SciPy's statistics are slow to import

    table = calibrated_thresholds(aligned, classes, precision)
    reviewed = table.filter(pl.col("threshold").is_null(), pl.col("right") + pl.col("wrong") > 0)
    if without := [f"{label} ({note})" for label, note in reviewed["label", "note"].rows()]:
        log.warning("%d reviewed species get no threshold: %s", len(without), some(without))
    return table


def _boxes(labels: Labels, files: ScoredFiles) -> pl.DataFrame | None:
    if not isinstance(labels, TimedLabels):
        return None
    calls = labels.spans.filter(verdict=PRESENT).drop_nulls("label")
    return renamed(calls, match_files(labels.files, files, labels.source), files)


def _in_names_of(taxonomy: dict[str, Taxon], scores: pl.DataFrame) -> pl.DataFrame:
    """Stock BirdNET's classes under the taxonomy's names, which the labels may use."""
    compound = [name for name, taxon in merged(classes_of(scores)).items() if taxon.common and name not in taxonomy]
    names = Names(taxonomy).translation(compound)
    counts = Counter([*names.values(), *scores.columns])
    return scores.rename({name: ours for name, ours in names.items() if counts[ours] == 1})


def _require_apart(inputs: Sequence[PathLike | pl.DataFrame | None], outputs: list[PathLike | None]) -> None:
    """An input that fastbird wrote would otherwise count as its own to replace."""
    read = [Path(path) for path in inputs if isinstance(path, str | os.PathLike)]
    taken = {path.resolve() for path in (*read, *(ledger_path(path) for path in read if path.name))}
    for output in filter(None, outputs):
        if Path(output).resolve() in taken:
            raise FastbirdError(f"--report and --thresholds write files, and {output} is in use. Name a new one.")
        taken.add(Path(output).resolve())


def _files(frame: pl.DataFrame, sounds: Mapping[str, ScoredAudio]) -> ScoredFiles:
    names = frame["file"].unique(maintain_order=True).to_list()
    return {name: sounds[name].path for name in names} if all(name in sounds for name in names) else names


def _aligned(frame: pl.DataFrame, labels: Labels, gaps: Gaps | None, sounds: Mapping[str, ScoredAudio]) -> Aligned:
    if isinstance(labels, pl.DataFrame):
        return by_clip(frame, labels)
    files = _files(frame, sounds)
    return by_window(frame, labels, gaps, files) if isinstance(labels, TimedLabels) else by_file(frame, labels, files)


def _without_training_audio(
    aligned: Aligned, frame: pl.DataFrame, tables: list[Path], sounds: Mapping[str, ScoredAudio], keep: bool
) -> tuple[Aligned, list[str]]:
    """The rows that test the model, and the files that do not."""
    if not tables:
        return aligned, []
    labelled = aligned.places.select("file", "catalogue").unique("file")
    files = frame.group_by("file").agg(seconds=pl.col("end").max()).join(labelled, "file")
    if not (leaked := sorted(trained_on(tables[0], files, sounds))):
        return aligned, []
    minutes = files.filter(pl.col("file").is_in(leaked))["seconds"].sum() / 60
    amount = f"{len(leaked)} of the {len(files)} labelled files ({minutes:.1f} minutes)"
    if keep:
        log.warning(f"The model trained on {amount}, so these figures are too hopeful")
        return aligned, leaked
    if len(leaked) == len(files):
        raise FastbirdError(f"The model trained on {amount}. Label other audio, or add --keep-trained.")
    log.warning(f"Leaving out {amount}, which the model trained on: {some(leaked)}. --keep-trained keeps them")
    return aligned.where(~aligned.places["file"].is_in(leaked).to_numpy()), leaked


def _from_birdnet(
    path: Path, labels: TimedLabels | RecordingLabels, known: dict[str, Taxon], audio: PathLike | None
) -> pl.DataFrame:
    """Its classes and files are the labels' own, so that a species or a recording which it never reports is a miss."""
    if isinstance(labels, TimedLabels):
        spans = labels.spans.select("file", "end", "label")
        labelled = labels.files
    else:
        spans = labels.rows.select("file", end=0.0, label=pl.concat_list("present", "absent")).explode("label")
        labelled = labels.rows["file"].unique(maintain_order=True).to_list()
        known = labels.taxa | known
    classes = spans["label"].drop_nulls().unique().sort().to_list()
    results = birdnet.read_results(path, Names(merged(classes, known)))
    if results.spans.height and not results.spans["label"].is_in(classes).any():
        raise FastbirdError(f"No species in {path} is among the labels. Give --taxonomy, so that names map.")

    # Results do not say how long a file is. Without the audio, it ends with its last label or detection.
    paths = list_audio([audio]).audio if audio else {}
    files = paths or labelled
    seconds = dict.fromkeys(filter(None, match_files(labelled, files, labels.source).values()), 0.0)
    if not paths:
        seconds |= dict(spans.group_by("file").agg(pl.col("end").max()).iter_rows())
    found = match_files(results.files, files, str(path))
    reported = dict.fromkeys(filter(None, found.values()))
    if results.spans.height and not reported:
        raise FastbirdError(f"{path} names none of the {'audio' if paths else 'labelled'} files; it has {some(found)}.")
    if re.search(r"\.BirdNET\.", path.name, re.IGNORECASE) and len(found) == 1:  # the result for one recording
        seconds = {file: seconds[file] for file in reported if file in seconds}
    elif silent := [file for file in seconds if file not in reported]:
        log.warning("%d labelled recordings have no detections, and count as missed: %s", len(silent), some(silent))
    if paths:
        seconds = {file: expected_seconds(paths[file]) for file in seconds | reported}
    return birdnet.as_scores(renamed(results.spans, found, files), seconds, classes)
