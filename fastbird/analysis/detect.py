"""`detect`: turn stored scores into detections, without running the model again."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import PositiveInt

from fastbird import limits
from fastbird.analysis.clips import ScoredAudio, pick_across_scores, review_clips, scored_audio
from fastbird.analysis.detection_files import Format, Sheet, sheets
from fastbird.analysis.thresholds import read_thresholds, thresholds_table
from fastbird.errors import FastbirdError, some
from fastbird.files.finding import printable
from fastbird.files.folders import PathLike
from fastbird.files.ledger import read_ledger, rows_by_file, shortfalls, warn_of_shortfalls
from fastbird.files.outputs import writing_folder
from fastbird.files.scores import KEY_COLUMNS, classes_of, scores_of
from fastbird.files.tables import from_frame, normal, write_table
from fastbird.labels.knowledge import TOUCHING_SECONDS
from fastbird.labels.species_list import chosen_species
from fastbird.labels.taxonomy import Names, Taxonomy, merged, read_taxonomy
from fastbird.options import checks_options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Detections:
    events: pl.DataFrame  # file, start, end, label, score
    path: Path | None
    clips: int
    partial: list[str]  # from the ledger, as is the next
    skipped: list[str]

    def summary(self) -> dict[str, Any]:
        counts = {
            "detections": self.events.height,
            "species": self.events["label"].n_unique(),
            "files": self.events["file"].n_unique(),
        }
        return (
            {"path": str(self.path)}
            | counts
            | {"clips": self.clips or None, "partial": self.partial, "skipped": self.skipped}
        )


@checks_options()
def detect(
    scores: PathLike | pl.DataFrame,
    *,
    threshold: float | PathLike | pl.DataFrame = 0.5,
    species: PathLike | Iterable[str] | None = None,
    merge: bool = True,
    format: Format = "csv",
    combined: bool = False,
    out: PathLike | None = None,
    taxonomy: PathLike | None = None,
    clips: PathLike | None = None,
    clips_per_species: PositiveInt = 20,
    audio: PathLike | None = None,
) -> Detections:
    """Windows that reach a `threshold`: one number, or a table of label and threshold.

    `species` is a list, or a file with one name a line. With `merge`, windows of a species that touch become one
    event, with their highest score. `out` is a folder that mirrors the scored tree; with `combined` it gets one
    table for all files. `audio` is the scored folder, where the ledger does not say.
    """
    if combined and format == "audacity":
        raise FastbirdError("Audacity takes one file of labels for each recording. Leave out --combined.")
    if out is not None and clips is not None and Path(out).resolve() == Path(clips).resolve():
        raise FastbirdError("--out and --clips must be different folders.")
    frame = scores_of(scores)
    known = merged(classes_of(frame), read_taxonomy(Path(taxonomy)) if taxonomy else {})
    thresholds = _thresholds(threshold, chosen_species(species, known), Names(known))
    seconds = dict(frame.group_by("file", maintain_order=True).agg(pl.col("end").max()).iter_rows())
    ledger = read_ledger(scores)
    warn_of_shortfalls(ledger)
    sounds = scored_audio(seconds, ledger, audio)
    events, chosen = _detections(frame, thresholds, merge, clips_per_species if clips else 0)
    del frame
    if lost := [
        file for file in chosen["file"].unique().sort() if not (file in sounds and sounds[file].is_as_scored())
    ]:
        raise FastbirdError(
            f"Clips need the audio that was scored, and {some(lost)} cannot be found or has changed since. "
            "Give its folder with --audio, or predict again."
        )

    recordings = _recordings(seconds, ledger, scores)
    clip_count = 0
    with ExitStack() as stack:
        if out is not None:
            place = stack.enter_context(writing_folder(Path(out), recordings))
            tables = sheets(format, _described(events, known, sounds), seconds, combined)
            for sheet in chain(tables, _not_analysed(ledger, scores)):
                with place(sheet.name) as scratch:
                    write_table(sheet.rows, scratch, sheet.header, sheet.separator)
        if clips is not None:
            place = stack.enter_context(writing_folder(Path(clips), recordings))
            for name, content in review_clips(chosen, sounds):
                with place(name) as scratch:
                    scratch.write_bytes(content)
                clip_count += 1
    return Detections(events, None if out is None else Path(out), clip_count, **shortfalls(ledger))


def _detections(
    frame: pl.DataFrame, thresholds: Mapping[str, float], merge: bool, clips_per_species: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events, and the windows to review."""
    files = pl.Enum(frame["file"].unique(maintain_order=True))
    keys = frame.select(KEY_COLUMNS).cast({"file": files})
    found = []
    for_review = []
    for label, level in thresholds.items():
        is_detected = (pl.col("score") >= pl.lit(level, pl.Float32)) & (pl.col("score") > 0)
        windows = keys.with_columns(score=frame[label]).filter(is_detected).sort("file", "start")
        windows = windows.with_columns(label=pl.lit(label, pl.Enum(list(thresholds))))
        found.append((_events(windows) if merge else windows).select(*KEY_COLUMNS, "label", "score"))
        for_review.append(pick_across_scores(windows, clips_per_species) if clips_per_species else windows.clear())
        if sum(part.height for part in found) > limits.DETECTIONS:
            raise FastbirdError(f"There are over {limits.DETECTIONS:,} detections. Raise --threshold.")
    as_text = pl.col("file", "label").cast(pl.String)
    events = pl.concat(found).sort("file", "start", "label")
    return events.with_columns(as_text), pl.concat(for_review).with_columns(as_text)


def _recordings(files: Iterable[str], ledger: pl.DataFrame, scores: PathLike | pl.DataFrame) -> set[str]:
    """What the result is about. Sites share file names and cards share a path, so the checksum counts too."""
    paths = {file: f"{row['path']} {row['checksum']}" for file, row in rows_by_file(ledger).items()}
    table = "" if isinstance(scores, pl.DataFrame) else printable(Path(scores).resolve())
    return {paths.get(normal(file)) or f"{table}/{file}" for file in files}


def _not_analysed(ledger: pl.DataFrame, scores: PathLike | pl.DataFrame) -> list[Sheet]:
    """The partial and the skipped files go with the detections, so that they are not read as silent."""
    rows = ledger.filter(pl.col("status").is_in(["partial", "skipped"])).select("file", "status", "seconds", "problem")
    return [Sheet(f"{Path(scores).stem}.not-analysed.csv", rows)] if rows.height else []  # type: ignore[arg-type]


def _thresholds(threshold: float | PathLike | pl.DataFrame, wanted: list[str], names: Names) -> dict[str, float]:
    if isinstance(threshold, int | float):
        if not 0 <= threshold <= 1:
            raise FastbirdError(f"--threshold must be from 0 to 1, or a file; not {threshold}.")
        return dict.fromkeys(wanted, threshold)
    table = from_frame(threshold) if isinstance(threshold, pl.DataFrame) else thresholds_table(Path(threshold))
    given = read_thresholds(table, names)
    if without := [name for name in wanted if name not in given]:
        if without == wanted:
            raise FastbirdError(f"{table.source} has no threshold for {some(without)}.")
        log.warning("%d species have no threshold, and are not looked for: %s", len(without), some(without))
    return {name: given[name] for name in wanted if name in given}


def _events(windows: pl.DataFrame) -> pl.DataFrame:
    """One species' sorted windows, with those that touch or overlap joined."""
    continues = (pl.col("file") == pl.col("file").shift()) & (
        pl.col("start") <= pl.col("end").shift() + TOUCHING_SECONDS
    )
    return windows.group_by((~continues.fill_null(False)).cum_sum().alias("event"), maintain_order=True).agg(
        pl.col("file", "start", "label").first(), pl.col("end", "score").max()
    )


def _described(events: pl.DataFrame, known: Taxonomy, sounds: Mapping[str, ScoredAudio]) -> pl.DataFrame:
    """The events with their species' names and their files' paths. For an unknown one, label or file stands in."""
    names = {
        field: pl.col("label").replace({label: getattr(taxon, field) or label for label, taxon in known.items()})
        for field in ("scientific", "common")
    }
    return events.with_columns(
        **names, path=pl.col("file").replace({file: printable(sound.path) for file, sound in sounds.items()})
    )
