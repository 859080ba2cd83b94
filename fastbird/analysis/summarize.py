"""`summarize`: a season's scores as activity, detection histories and one page."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any

import polars as pl
from pydantic import Field, PositiveInt

from fastbird.analysis import effort
from fastbird.analysis.cutoffs import Threshold, cutoffs_for, detected_windows
from fastbird.analysis.effort import PLACE
from fastbird.analysis.histories import Occasions
from fastbird.analysis.season import Scores, Season
from fastbird.errors import FastbirdError, some
from fastbird.files.folders import PathLike
from fastbird.files.ledger import ledger_path
from fastbird.files.outputs import writing_folder
from fastbird.files.tables import write_table, write_tables
from fastbird.labels.recordings import safe_name
from fastbird.labels.taxonomy import merged, read_taxonomy
from fastbird.options import checks_options

log = logging.getLogger(__name__)

Day = Annotated[date, Field(strict=False)]  # or its text
_SHORTEST_SECONDS = 1e-3  # of effort, below which it is rounding


@dataclass(frozen=True)
class Summary:
    path: Path | None
    species: list[str]  # that were looked for
    effort: pl.DataFrame  # site, date, hour, hours_analysed; a row for each hour with any audio
    counts: pl.DataFrame  # species, site, date, hour, detections, windows; a row for each with any
    not_counted: pl.DataFrame  # file, site, reason
    occasions: Occasions = field(repr=False)

    @property
    def activity(self) -> pl.DataFrame:
        """A row for each species in each hour that was analysed."""
        return pl.concat(map(self.activity_of, self.species))

    def activity_of(self, species: str) -> pl.DataFrame:
        own = self.counts.filter(species=species).drop("species")
        rows = self.effort.join(own, PLACE, "left", maintain_order="left").fill_null(0)
        rate = pl.col("detections") / pl.col("hours_analysed")
        return rows.select(pl.lit(species).alias("species"), pl.all(), detections_per_hour=rate)

    def history(self, species: str) -> pl.DataFrame:
        """A row for each site, with y.1, y.2 and so on, then effort.1 and so on in hours. Null without effort."""
        if species not in self.species:
            raise FastbirdError(f"{species} is not among {some(self.species)}.")
        return self.occasions.history(self.counts.filter(species=species))

    def summary(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "sites": len(self.occasions.sites),
            "days": self.effort["date"].n_unique(),
            "occasions": self.occasions.table.height,
            "hours": self.effort["hours_analysed"].sum(),
            "detections": int(self.counts["detections"].sum()),
            "species": self.counts["species"].n_unique(),
            "not_counted": self.not_counted.height,
        }


@checks_options()
def summarize(
    scores: Scores,
    *,
    threshold: Threshold = 0.5,
    species: PathLike | Iterable[str] | None = None,
    site: PathLike | None = None,
    timezone: str | None = None,
    occasion_days: PositiveInt = 1,
    first_day: Day | None = None,
    last_day: Day | None = None,
    taxonomy: PathLike | None = None,
    out: PathLike | None = None,
) -> Summary:
    """Count what `detect` would find, by species, site, day and hour, beside the audio that was analysed.

    Days and hours are those of `timezone`; by default, of the one that `predict` was given, or else of each recorder.
    Occasions count from `first_day`. `out` is a folder for the tables and the page.
    """
    season = Season(scores, site, timezone)
    if season.without_ledger:
        log.warning(
            f"{some(season.without_ledger)} has no ledger beside it, so dead recorders and damaged stretches read as "
            f"absence, and times come from names alone. Copy {ledger_path(season.without_ledger[0]).name} too"
        )
    known = merged(season.classes, read_taxonomy(Path(taxonomy)) if taxonomy else {})
    cutoffs = cutoffs_for(threshold, species, known)
    files, seconds, counts = _counted(season, cutoffs)
    in_season = pl.col("date").is_between(first_day or date.min, last_day or date.max)
    hours = seconds.filter(in_season).select(*PLACE, hours_analysed=pl.col("seconds") / 3600).sort(PLACE)
    not_counted = _not_counted(files)
    if hours.is_empty():
        raise FastbirdError(_why_nothing_counts(not_counted, seconds))
    if not_counted.height:
        reasons = [f"{count}: {reason}" for reason, count in not_counted["reason"].value_counts(sort=True).rows()]
        log.warning("%d files lower the effort (%s)", not_counted.height, some(reasons, 4))

    occasions = Occasions(hours, season.sites, occasion_days, first_day, last_day)
    folder = None if out is None else Path(out)
    result = Summary(folder, list(cutoffs), hours, counts.filter(in_season), not_counted, occasions)
    if folder is not None:
        from fastbird.analysis.season_page import render

        with writing_folder(folder, season.recordings()) as place:
            for name, parts in _tables(result):
                with place(name) as scratch:
                    write_tables(parts, scratch)
            for name in result.species:
                with place(f"histories/{safe_name(name)}.csv") as scratch:
                    write_table(result.history(name), scratch, missing="NA")
            with place("summary.html") as scratch:
                scratch.write_text(render(result, season, cutoffs, known), "utf-8")
    return result


def _counted(season: Season, cutoffs: Mapping[str, float]) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """The files with any `reason` that they do not count, the seconds by hour, and the counts by hour and species."""
    files = season.files.with_columns(reason=effort.why_not_counted(season.files, season.zone))
    counting = files.filter(pl.col("reason").is_null())
    effort.warn_of_twins(counting)
    seconds = []
    counts = []
    for batch in season.batches():
        own = counting.select("file", "site", "utc", "offset").join(batch.select("file").unique(), "file", "semi")
        seconds.append(effort.seconds_by_hour(effort.covered_stretches(batch), own, season.zone))
        counts.append(_by_hour(detected_windows(batch, cutoffs), own, season))
    lost = effort.seconds_by_hour(effort.lost_stretches(counting), counting, season.zone)
    total = pl.concat([*seconds, lost.with_columns(-pl.col("seconds"))]).group_by(PLACE).sum()
    total = total.filter(pl.col("seconds") > _SHORTEST_SECONDS).with_columns(pl.col("seconds").round(3))
    by_hour = pl.concat(counts).group_by("species", *PLACE).sum().join(total, PLACE, "semi")
    return files, total, by_hour.cast({"species": pl.String})


def _by_hour(windows: pl.DataFrame, files: pl.DataFrame, season: Season) -> pl.DataFrame:
    """A window, and the detection that it begins, count in the hour in which it starts."""
    rows = windows.join(files.cast({"file": windows["file"].dtype}), "file")
    quarter = ((effort.epoch_seconds() + pl.col("start")) // effort.QUARTER_SECONDS).cast(pl.Int64)
    rows = rows.group_by("site", "offset", species="label", quarter=quarter).agg(
        detections=pl.col("begins").sum(), windows=pl.len()
    )
    return effort.with_hours(rows, season.zone).group_by("species", *PLACE).agg(pl.col("detections", "windows").sum())


def _not_counted(files: pl.DataFrame) -> pl.DataFrame:
    in_part = pl.when(status="partial").then("in part: " + pl.col("problem").fill_null("damaged"))
    return files.select("file", "site", reason=pl.coalesce("reason", in_part)).drop_nulls("reason").sort("file")


def _why_nothing_counts(not_counted: pl.DataFrame, seconds: pl.DataFrame) -> str:
    if seconds.height:
        return (
            f"The audio is from {seconds['date'].min()!s} to {seconds['date'].max()!s}. Check the first and last day."
        )
    file, _, reason = not_counted.filter(pl.col("reason") == pl.col("reason").mode().first()).row(0)
    return f"No file counts. Most are as {file}: {reason}. See --timezone and --site."


def _tables(result: Summary) -> Iterator[tuple[str, Iterable[pl.DataFrame]]]:
    yield "activity.csv", map(result.activity_of, result.species)
    yield "effort.csv", [result.effort]
    yield "occasions.csv", [result.occasions.table]
    yield "not-counted.csv", [result.not_counted]
