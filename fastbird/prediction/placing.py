"""When and where each file of a ledger was recorded."""

import logging
from pathlib import Path

import polars as pl

from fastbird.audio.clock import clock_of
from fastbird.errors import some
from fastbird.files.finding import Listing, printable
from fastbird.files.folders import PathLike
from fastbird.files.times import Zone, as_iso, offset_in, utc_of, why_unknown
from fastbird.labels.sites import sites_of

log = logging.getLogger(__name__)

_RECORDERS_OWN = r"(?i)(^|/)(CONFIG|.*_Summary)\.txt$"  # AudioMoth's and Song Meter's; a dead recorder leaves no more


def with_times(ledger: pl.DataFrame, earlier: pl.DataFrame, listing: Listing, zone: Zone | None) -> pl.DataFrame:
    """A file that is as it was in the `earlier` ledger is not opened again, for it may be out of reach."""
    known = earlier.select("path", "checksum", "clock").drop_nulls().unique(["path", "checksum"])
    rows = ledger.drop("clock").join(known, ["path", "checksum"], "left", maintain_order="left")
    clocks = [
        clock or (None if status == "ignored" else clock_of(listing.audio.get(file, Path(path))))
        for file, path, status, clock in rows["file", "path", "status", "clock"].iter_rows()
    ]
    clock = pl.col("clock")
    ledger = ledger.with_columns(
        clock=pl.Series(clocks, dtype=pl.String), timezone=pl.lit(zone and zone.name, pl.String)
    )
    ledger = ledger.with_columns(datetime=as_iso(utc_of(clock, zone), offset_in(clock), zone))
    unplaced = ledger.filter(clock.is_not_null(), pl.col("datetime").is_null())
    if unplaced.height:
        remedy = "If the clocks kept one offset, predict again with that as" if zone else "Name it with"
        files = some(unplaced["file"], 3)
        reason = why_unknown(unplaced, zone)[0]
        log.warning(f"{len(unplaced)} files get no time ({files}): for each, {reason}. {remedy} --timezone")
    return ledger


def sites_in(ledger: pl.DataFrame, whole: Listing, rule: PathLike | None) -> pl.Expr:
    """Found together with those of the other parts, since the rule may give this part's files none."""
    files = pl.concat([ledger["file"], pl.Series(list(whole.audio), dtype=pl.String)])
    sites = sites_of(files, rule, printable(Path(whole.root.name)))[: ledger.height]
    is_recorders = pl.col("file").str.contains(_RECORDERS_OWN) & pl.col("file").str.contains("/")
    return pl.when((pl.col("status") != "ignored") | is_recorders).then(sites).alias("site")


def warn_if_placed_anew(ledger: pl.DataFrame, earlier: pl.DataFrame) -> None:
    pairs = earlier.join(ledger, ["path", "checksum"], suffix="_now")
    for column in ("site", "timezone"):
        then = pl.col(column)
        if (changed := pairs.filter(then.is_not_null(), then.ne_missing(pl.col(f"{column}_now")))).height:
            before, now = changed[column, f"{column}_now"].row(0)
            log.warning(f"The {column} of {len(changed)} files changes, as from {before} to {now}. See --{column}")
