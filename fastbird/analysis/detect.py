"""`detect`: turn stored scores into detections, without running the model again."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import soundfile
from pydantic import PositiveInt

from fastbird import limits
from fastbird.analysis.clips import CLIP_RATE, audio_paths, pick_across_scores, review_clips
from fastbird.analysis.detection_files import Format, sheets
from fastbird.analysis.thresholds import read_thresholds, thresholds_table
from fastbird.errors import FastbirdError, did_you_mean, some
from fastbird.files.finding import printable
from fastbird.files.folders import PathLike
from fastbird.files.outputs import writing_folder
from fastbird.files.scores import KEY_COLUMNS, classes_of, scores_of
from fastbird.files.tables import from_frame, normal, read_text, write_table
from fastbird.labels.metadata import LABEL_COLUMNS
from fastbird.labels.taxonomy import Names, Taxonomy, merged, read_taxonomy
from fastbird.labels.timed import TOUCHING_SECONDS
from fastbird.options import checks_options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Detections:
    events: pl.DataFrame  # file, start, end, label, score
    path: Path | None
    clips: int

    def summary(self) -> dict[str, Any]:
        counts = {
            "detections": self.events.height,
            "species": self.events["label"].n_unique(),
            "files": self.events["file"].n_unique(),
        }
        return {"path": str(self.path)} | counts | {"clips": self.clips or None}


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
    thresholds = _thresholds(threshold, _wanted(species, known), Names(known))
    seconds = dict(frame.group_by("file", maintain_order=True).agg(pl.col("end").max()).iter_rows())
    paths = audio_paths(seconds, scores, audio)

    keys = frame.select(KEY_COLUMNS).with_columns(pl.col("file").cast(pl.Enum(list(seconds))))
    found = []
    for_review = []
    for label, level in thresholds.items():
        windows = keys.with_columns(score=frame[label]).filter(
            pl.col("score") >= pl.lit(level, pl.Float32), pl.col("score") > 0
        )
        windows = windows.sort("file", "start").with_columns(label=pl.lit(label, pl.Enum(list(thresholds))))
        found.append((_events(windows) if merge else windows).select(*KEY_COLUMNS, "label", "score"))
        for_review += [pick_across_scores(windows, clips_per_species)] if clips else []
        if sum(part.height for part in found) > limits.DETECTIONS:
            raise FastbirdError(f"There are over {limits.DETECTIONS:,} detections. Raise --threshold.")
    del frame
    as_text = pl.col("file", "label").cast(pl.String)
    events = pl.concat(found).sort("file", "start", "label").with_columns(as_text)
    chosen = pl.concat(for_review).with_columns(as_text) if clips else events.clear()
    if lost := sorted({file for file in chosen["file"] if not (file in paths and paths[file].is_file())}):
        raise FastbirdError(f"Clips need the audio, and {some(lost)} cannot be found. Give its folder with --audio.")

    clip_count = 0
    with ExitStack() as stack:
        if out is not None:
            place = stack.enter_context(writing_folder(Path(out)))
            for sheet in sheets(format, _described(events, known, paths), seconds, combined):
                with place(sheet.name) as scratch:
                    write_table(sheet.rows, scratch, sheet.header, sheet.separator)
        if clips is not None:
            place = stack.enter_context(writing_folder(Path(clips)))
            for name, samples in review_clips(chosen, paths):
                with place(name) as scratch, scratch.open("wb") as file:
                    soundfile.write(file, samples, CLIP_RATE, "PCM_24", format="WAV")
                clip_count += 1
    return Detections(events, None if out is None else Path(out), clip_count)


def _wanted(species: PathLike | Iterable[str] | None, known: Taxonomy) -> list[str]:
    if species is None:
        return list(known)
    if isinstance(species, str | os.PathLike):
        lines = [line.strip(' \t,;"') for line in normal(read_text(Path(species))).splitlines()]
        species = [line for line in lines if line and line.casefold() not in LABEL_COLUMNS]
    names = Names(known)
    listed = list(species)
    found = {name: names.find(name) for name in listed}
    if unknown := [name for name, label in found.items() if label is None]:
        hint = did_you_mean(unknown[0], known) or " --taxonomy can map other names."
        if len(unknown) == len(found):
            raise FastbirdError(f"None of the species ({some(unknown)}) is a class.{hint}")
        log.warning("Ignoring %d species that are not classes: %s.%s", len(unknown), some(unknown), hint)
    if not found:
        raise FastbirdError("The list of species is empty.")
    wanted = set(found.values())
    return [name for name in known if name in wanted]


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


def _described(events: pl.DataFrame, known: Taxonomy, paths: Mapping[str, Path]) -> pl.DataFrame:
    """The events with their species' names and their files' paths. For an unknown one, label or file stands in."""
    names = {
        field: pl.col("label").replace({label: getattr(taxon, field) or label for label, taxon in known.items()})
        for field in ("scientific", "common")
    }
    return events.with_columns(
        **names, path=pl.col("file").replace({file: printable(path) for file, path in paths.items()})
    )
