"""When and where each file of a ledger was recorded."""

import logging
from pathlib import Path

import polars as pl

from fastbird.audio.clock import clock_of
from fastbird.errors import some
from fastbird.files.finding import Listing
from fastbird.files.times import Zone, as_iso, offset_in, utc_of, why_unknown

log = logging.getLogger(__name__)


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
        remedy = "If the clocks kept one offset, give that as --timezone" if zone else "Name it with --timezone"
        files = some(unplaced["file"], 3)
        log.warning(
            f"{len(unplaced)} files get no time ({files}): for each, {why_unknown(unplaced, zone)[0]}. {remedy}"
        )
    return ledger
