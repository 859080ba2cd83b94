"""Recorders' clocks as points in time, and those in a zone. In tables both are ISO 8601 text."""

import re
from typing import NamedTuple

import polars as pl

from fastbird.errors import FastbirdError

_FORM = "%Y-%m-%dT%H:%M:%S%.f"
_OFFSET = r"([+-])(\d\d):(\d\d)$"


class Zone(NamedTuple):
    name: str
    fixed_seconds: int | None = None  # ahead of UTC, for a zone with no summer time

    @classmethod
    def named(cls, text: str) -> "Zone":
        if fixed := re.fullmatch(r"(?i)(?:UTC|GMT)?([+-])(1[0-4]|0?\d)(?::?([0-5]\d))?", text.strip()):
            sign, hours, minutes = fixed.groups("00")
            seconds = 3600 * int(hours) + 60 * int(minutes)
            return cls(f"UTC{sign}{int(hours):02d}:{minutes}", -seconds if sign == "-" else seconds)
        try:
            pl.Series(dtype=pl.Datetime).dt.replace_time_zone(text or "none")
        except pl.exceptions.PolarsError:
            raise FastbirdError(
                f"--timezone must be a zone such as Europe/London, or an offset such as UTC-4; not {text!r}."
            ) from None
        return cls(text)

    def to_utc(self, wall: pl.Expr) -> pl.Expr:
        """Null for a time that a change of summer time skips or repeats."""
        if self.fixed_seconds is not None:
            return wall - pl.duration(seconds=self.fixed_seconds)
        zoned = wall.dt.replace_time_zone(self.name, ambiguous="null", non_existent="null")
        return zoned.dt.convert_time_zone("UTC").dt.replace_time_zone(None)

    def to_wall(self, utc: pl.Expr) -> pl.Expr:
        if self.fixed_seconds is not None:
            return utc + pl.duration(seconds=self.fixed_seconds)
        return utc.dt.replace_time_zone("UTC").dt.convert_time_zone(self.name).dt.replace_time_zone(None)


def offset_in(text: pl.Expr) -> pl.Expr:
    """In seconds ahead of UTC, or null."""
    sign, hours, minutes = (text.str.extract(_OFFSET, group) for group in (1, 2, 3))
    return pl.when(sign == "-").then(-1).otherwise(1) * (3600 * hours.cast(pl.Int32) + 60 * minutes.cast(pl.Int32))


def utc_of(clock: pl.Expr, zone: Zone | None) -> pl.Expr:
    """A clock's own offset comes before `zone`. With neither it is null."""
    wall = clock.str.replace(_OFFSET, "").str.to_datetime(_FORM, time_unit="us", strict=False)
    by_its_own = wall - pl.duration(seconds=offset_in(clock))
    return pl.coalesce(by_its_own, zone.to_utc(wall)) if zone else by_its_own


def wall_of(utc: pl.Expr, own_offset: pl.Expr, zone: Zone | None) -> pl.Expr:
    """The time of day in `zone`, or with none by the recorder's own offset."""
    return zone.to_wall(utc) if zone else utc + pl.duration(seconds=own_offset)


def as_iso(utc: pl.Expr, own_offset: pl.Expr, zone: Zone | None) -> pl.Expr:
    wall = wall_of(utc, own_offset, zone)
    ahead = (wall - utc).dt.total_minutes()
    hours, minutes = (part.cast(pl.String).str.zfill(2) for part in (ahead.abs() // 60, ahead.abs() % 60))
    sign = pl.when(ahead < 0).then(pl.lit("-")).otherwise(pl.lit("+"))
    return pl.concat_str(wall.dt.to_string(_FORM), sign, hours, pl.lit(":"), minutes)


def later_by(utc: pl.Expr, seconds: pl.Expr) -> pl.Expr:
    return utc + pl.duration(milliseconds=(seconds * 1000).round().cast(pl.Int64))


def why_unknown(files: pl.DataFrame, zone: Zone | None) -> pl.Series:
    """For rows with a `clock` that gives no point in time."""
    no_zone = "its clock's time is skipped or repeated as summer time changes" if zone else "its clock has no zone"
    reason = pl.when(pl.col("clock").is_null()).then(pl.lit("it has no time in its name or metadata"))
    return files.select(problem=reason.otherwise(pl.lit(no_zone))).to_series()
