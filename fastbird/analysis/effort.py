"""How much audio was analysed at each site in each hour, and which files count for less than they hold."""

import logging

import polars as pl

from fastbird.errors import some
from fastbird.files.times import Zone, wall_of, why_unknown

log = logging.getLogger(__name__)

# Every zone's hours, and its changes of summer time, begin on a quarter of an hour of UTC.
QUARTER_SECONDS = 900
PLACE = ("site", "date", "hour")


def why_not_counted(files: pl.DataFrame, zone: Zone | None) -> pl.Series:
    """For each of a season's files, the reason that it is in no figure at all; or null."""
    is_copy = ~pl.struct("site", "utc", "checksum").is_first_distinct() & pl.col("checksum").is_not_null()
    in_two_forms = pl.col("seconds").fill_null(0).rank("ordinal", descending=True).over("utc", _without_suffix()) > 1
    reason = (
        pl.when(pl.col("status") == "skipped").then(pl.col("problem").fill_null("skipped"))
        .when(pl.col("utc").is_null()).then(why_unknown(files, zone))
        .when(pl.col("site").is_null()).then(pl.lit("it has no site"))
        .when(is_copy | in_two_forms).then(pl.lit("a copy of another file of its site"))
        .when(pl.col("silent").list.len() == 1, _is_all_silent()).then(pl.lit("digital silence throughout"))
    )  # fmt: skip
    return with_silences(files).select(reason=reason).to_series()


def _without_suffix() -> pl.Expr:
    return pl.col("file").str.replace(r"\.[^./]*$", "")


def warn_of_twins(files: pl.DataFrame) -> None:
    """Two recorders at a site may give their files one name, but so does a copy that was cut short."""
    name = _without_suffix().str.extract("([^/]*)$")
    if (twins := files.filter(pl.struct("site", "utc", name).is_duplicated())["file"]).len():
        log.warning(
            f"{len(twins)} different files share their site, time and name with another ({some(twins, 2)}), and count "
            "as from different recorders. Remove any that is a copy, and predict again"
        )


def with_silences(files: pl.DataFrame) -> pl.DataFrame:
    """The ledger's `silent`, as in "0-5 20-35", as a list of starts and ends."""
    edges = pl.element().str.split_exact("-", 1).struct.rename_fields(["start", "end"])
    spans = pl.List(pl.Struct({"start": pl.Float64, "end": pl.Float64}))
    return files.with_columns(pl.col("silent").str.split(" ").list.eval(edges).cast(spans, strict=False))


def _is_all_silent() -> pl.Expr:
    span = pl.col("silent").list.first()
    return span.struct.field("end") - span.struct.field("start") > pl.col("seconds") - 0.01


def lost_stretches(files: pl.DataFrame) -> pl.DataFrame:
    """file, start and end of the silence that stands in for damage. In a whole file, silence is what was heard."""
    spans = with_silences(files.filter(status="partial")).select("file", "silent").explode("silent")
    return spans.drop_nulls().unnest("silent").drop_nulls()


def covered_stretches(rows: pl.DataFrame) -> pl.DataFrame:
    """file, start and end of the audio that rows of scores cover, however they overlap."""
    rows = rows.select("file", "start", "end").sort("file", "start")
    begins = (pl.col("start") > pl.col("end").cum_max().shift().over("file")).fill_null(True)
    stretches = rows.group_by(begins.cum_sum().alias("stretch"))
    return stretches.agg(pl.col("file", "start").first(), pl.col("end").max()).drop("stretch")


def seconds_by_hour(stretches: pl.DataFrame, files: pl.DataFrame, zone: Zone | None) -> pl.DataFrame:
    """site, date, hour and seconds. A stretch is split among the hours that it spans."""
    rows = stretches.join(files.select("file", "site", "utc", "offset"), "file")
    rows = rows.with_columns(pl.col("start", "end") + epoch_seconds())
    first = (pl.col("start") // QUARTER_SECONDS).cast(pl.Int64)
    rows = rows.with_columns(quarter=pl.int_ranges(first, (pl.col("end") // QUARTER_SECONDS).cast(pl.Int64) + 1))
    edge = pl.col("quarter") * QUARTER_SECONDS
    seconds = pl.min_horizontal("end", edge + QUARTER_SECONDS) - pl.max_horizontal("start", edge)
    return with_hours(rows.explode("quarter"), zone).group_by(PLACE).agg(seconds=seconds.sum())


def epoch_seconds() -> pl.Expr:
    """Of a file's start."""
    return pl.col("utc").dt.epoch("us") / 1e6


def with_hours(rows: pl.DataFrame, zone: Zone | None) -> pl.DataFrame:
    """From `quarter` and `offset`, the local `date` and `hour`."""
    utc = (pl.col("quarter") * (QUARTER_SECONDS * 1_000_000)).cast(pl.Datetime("us"))
    rows = rows.with_columns(wall=wall_of(utc, pl.col("offset"), zone))
    return rows.with_columns(date=pl.col("wall").dt.date(), hour=pl.col("wall").dt.hour()).drop("wall")
