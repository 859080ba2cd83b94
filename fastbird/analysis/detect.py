"""`detect`: turn stored scores into detections, without running the model again."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import PositiveInt

from fastbird.analysis.clips import ScoredAudio, clip_rate, review_clips, scored_audio, with_clip_names
from fastbird.analysis.cutoffs import Threshold, as_events, cutoffs_for, detected_windows
from fastbird.analysis.detection_files import Format, Sheet, sheets
from fastbird.analysis.review import ClipChoice, Sampling, read_verdicts, write_index
from fastbird.analysis.season import Scores, Season
from fastbird.errors import FastbirdError, some
from fastbird.files.finding import printable
from fastbird.files.folders import PathLike
from fastbird.files.ledger import shortfalls
from fastbird.files.outputs import writing_folder
from fastbird.files.spool import Spool
from fastbird.files.tables import write_tables
from fastbird.labels.taxonomy import Taxonomy, merged, read_taxonomy
from fastbird.options import checks_options

log = logging.getLogger(__name__)

_CLIPS_ACROSS_SCORES = 20


@dataclass(frozen=True)
class Detections:
    path: Path | None
    clips: int
    partial: list[str]  # from the ledger, as is the next
    skipped: list[str]
    unknown_times: int  # scored files with no start time
    _batches: Spool = field(repr=False)

    @cached_property
    def events(self) -> pl.DataFrame:
        """file, start, end, label, score, site and datetime."""
        return pl.concat(self._batches)

    def summary(self) -> dict[str, Any]:
        detections = 0
        files = 0
        species = set[str]()
        for batch in self._batches:
            detections += batch.height
            files += batch["file"].n_unique()
            species.update(batch["label"].unique())
        counts = {"path": str(self.path), "detections": detections, "species": len(species), "files": files}
        unusual = {"clips": self.clips or None, "unknown_times": self.unknown_times or None}
        return counts | unusual | {"partial": self.partial, "skipped": self.skipped}


@checks_options()
def detect(
    scores: Scores,
    *,
    threshold: Threshold = 0.5,
    species: PathLike | Iterable[str] | None = None,
    merge: bool = True,
    format: Format = "csv",
    combined: bool = False,
    out: PathLike | None = None,
    taxonomy: PathLike | None = None,
    clips: PathLike | None = None,
    clips_by: Sampling = "scores",
    clips_per_species: PositiveInt | None = None,
    site: PathLike | None = None,
    timezone: str | None = None,
    audio: PathLike | None = None,
) -> Detections:
    """Windows that reach a `threshold`: one number, or a table of label and threshold.

    `species` is a list, or a file with one name a line. With `merge`, windows of a species that touch become one
    event, with their highest score. `out` is a folder that mirrors the scored tree; with `combined` it gets one
    table for all files. `clips` is a folder of windows to review, without those that are sorted there already.
    `audio` is the scored folder, where the ledger does not say.
    """
    if combined and format == "audacity":
        raise FastbirdError("Audacity takes one file of labels for each recording. Leave out --combined.")
    if out is not None and clips is not None and Path(out).resolve() == Path(clips).resolve():
        raise FastbirdError("--out and --clips must be different folders.")
    season = Season(scores, site, timezone)
    known = merged(season.classes, read_taxonomy(Path(taxonomy)) if taxonomy else {})
    cutoffs = cutoffs_for(threshold, species, known)
    choice = None if clips is None else _clip_choice(season, Path(clips), known, clips_by, clips_per_species)
    events = _events(season, cutoffs, merge, choice)
    if choice:
        chosen = with_clip_names(season.located(choice.chosen()), season.scored_files["file"])
        chosen = chosen.join(season.files.select("file", "checksum"), "file", "left", maintain_order="left")
        sounds = _audio_for(chosen, season, audio)

    written: list[str] = []
    with ExitStack() as stack:
        if out is not None:
            place = stack.enter_context(writing_folder(Path(out), season.recordings()))
            for sheet in _sheets(events, season, known, format, combined, audio):
                with place(sheet.name) as scratch:
                    write_tables(sheet.parts, scratch, sheet.header, sheet.separator)
        if clips is not None:
            stack.callback(lambda: write_index(Path(clips), chosen) if written else None)  # once old clips are gone
            place = stack.enter_context(writing_folder(Path(clips), season.recordings()))
            for name, content in review_clips(chosen, sounds, clip_rate(season.model)):
                with place(name) as scratch:
                    scratch.write_bytes(content)
                written.append(name)
    return Detections(
        None if out is None else Path(out),
        len(written),
        **shortfalls(season.ledger),
        unknown_times=season.scored_files["utc"].null_count(),
        _batches=events,
    )


def _clip_choice(season: Season, folder: Path, known: Taxonomy, sampling: Sampling, count: int | None) -> ClipChoice:
    files = season.scored_files
    if sampling == "site-day" and (unplaced := files.filter(pl.col("site").is_null() | pl.col("utc").is_null())).height:
        problem = f"{len(unplaced)} files have no site or no time, and give no clips: {some(unplaced['file'], 3)}"
        if len(unplaced) == len(files):
            raise FastbirdError(f"{problem}. See --timezone and --site.")
        log.warning(problem)
    count = count or (_CLIPS_ACROSS_SCORES if sampling == "scores" else None)
    return ClipChoice(sampling, count, read_verdicts(folder, known, files), files, season.zone)


def _events(season: Season, cutoffs: Mapping[str, float], merge: bool, choice: ClipChoice | None) -> Spool:
    events = Spool()
    for batch in season.batches():
        windows = detected_windows(batch, cutoffs)
        if choice:
            choice.add(windows)
        found = (as_events(windows) if merge else windows).drop("begins").sort("file", "start", "label")
        events.add(season.located(found.cast({"file": pl.String, "label": pl.String})))
    return events


def _audio_for(chosen: pl.DataFrame, season: Season, audio: PathLike | None) -> dict[str, ScoredAudio]:
    files = season.scored_files
    sounds = scored_audio(files if audio else files.join(chosen, "file", "semi"), audio)
    wanted = chosen["file"].unique().sort()
    if lost := [file for file in wanted if not (file in sounds and sounds[file].is_as_scored())]:
        raise FastbirdError(
            f"Clips need the audio that was scored, and {some(lost)} cannot be found or has changed since. "
            "Give its folder with --audio, or predict again."
        )
    return sounds


def _sheets(
    events: Spool, season: Season, known: Taxonomy, format: str, combined: bool, audio: PathLike | None
) -> Iterator[Sheet]:
    """A label stands in for a name that is not known, and a file's name for its path."""
    names = {
        kind: pl.col("label").replace({label: getattr(taxon, kind) or label for label, taxon in known.items()})
        for kind in ("scientific", "common")
    }
    files = season.scored_files
    if format == "csv":
        given = {kind: name for kind, name in names.items() if any(getattr(taxon, kind) for taxon in known.values())}
        last = "site", "datetime"
        yield Sheet("detections.csv", (batch.select(pl.exclude(last), **given).hstack(batch[last]) for batch in events))
    else:
        found = [(file, printable(sound.path)) for file, sound in scored_audio(files, audio).items()]
        paths = pl.DataFrame(found, {"file": pl.String, "path": pl.String}, orient="row")
        band = {"low_hz": round(season.model.low_hz), "high_hz": round(season.model.high_hz)}
        joined = (batch.join(paths, "file", "left", maintain_order="left") for batch in events)
        described = (batch.with_columns(**names, **band, path=pl.coalesce("path", "file")) for batch in joined)
        yield from sheets(format, described, files, combined)
    # These go with the detections, so that they are not read as silent.
    unread = season.ledger.filter(pl.col("status").is_in(["partial", "skipped"]))
    if unread.height:
        yield Sheet(f"{season.name}.not-analysed.csv", [unread.select("file", "status", "seconds", "problem")])
