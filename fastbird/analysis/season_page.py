"""The page of `summarize`: the gaps in recording, and each species' activity through the day and the season."""

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from PIL import Image

from fastbird.analysis.histories import Occasions
from fastbird.analysis.pages import image_address, render_page, shown_name
from fastbird.analysis.season import Season
from fastbird.files.pictures import bar_chart
from fastbird.labels.taxonomy import Taxonomy

if TYPE_CHECKING:
    from fastbird.analysis.summarize import Summary

_CHARTED_SPECIES = 200
_MOST_BARS = 180
_NO_AUDIO = 244, 199, 195
_LEAST_AUDIO = np.array([198, 219, 239])
_MOST_AUDIO = np.array([8, 69, 148])


def render(result: "Summary", season: Season, cutoffs: Mapping[str, float], taxonomy: Taxonomy) -> str:
    days = Occasions(result.effort, result.occasions.sites, 1, result.occasions.first_day, result.occasions.last_day)
    totals = result.counts.group_by("species").agg(
        pl.col("detections").sum(), sites=pl.col("site").n_unique(), days=pl.col("date").n_unique()
    )
    table = pl.DataFrame({"species": list(cutoffs), "threshold": list(map(float, cutoffs.values()))})
    table = table.join(totals, "species", "left").fill_null(0).sort(-pl.col("detections").cast(pl.Int64), "species")
    species = [row | {"name": shown_name(row["species"], taxonomy)} for row in table.to_dicts()]
    charted = [row for row in species if row["detections"]][:_CHARTED_SPECIES]
    return render_page(
        "summary.html.jinja",
        summary=result.summary(),
        model=season.model.name,
        zone=season.zone and season.zone.name,
        days=days,
        sites=_sites(days),
        species=species,
        charts={row["name"]: _charts(result, row["species"], days) for row in charted},
        not_counted=result.not_counted["reason"].value_counts(sort=True).head(12).rows(),
    )


def _sites(days: Occasions) -> list[dict[str, Any]]:
    """Each with a strip that has a pixel for each day."""
    shares = (days.hours / days.hours.max())[..., None]
    pixels = np.where(shares > 0, _LEAST_AUDIO + shares * (_MOST_AUDIO - _LEAST_AUDIO), _NO_AUDIO).astype(np.uint8)
    return [
        {"name": name, "hours": hours.sum(), "gaps": (hours == 0).sum()}
        | {"strip": image_address(Image.fromarray(strip[None]), "png")}
        for name, hours, strip in zip(days.sites, days.hours, pixels, strict=True)
    ]


def _charts(result: "Summary", species: str, days: Occasions) -> list[str]:
    counts = result.counts.filter(species=species)

    def rates(bar: pl.Expr, bars: int) -> np.ndarray:
        """NaN where nothing was analysed."""
        found, hours = (
            np.bincount(rows.select(bar).to_series().to_numpy(), rows[column].to_numpy(), bars)
            for rows, column in ((counts, "detections"), (result.effort, "hours_analysed"))
        )
        return np.divide(found, hours, out=np.full(bars, np.nan), where=hours > 0)

    days_a_bar = -(-days.table.height // _MOST_BARS)
    bars = -(-days.table.height // days_a_bar)
    dates = {bar: f"{days.first_day + timedelta(bar * days_a_bar):%d %b}" for bar in (0, bars // 2, bars - 1)}
    by_day = rates((pl.col("date") - days.first_day).dt.total_days() // days_a_bar, bars)
    return [
        bar_chart("Through the day", rates(pl.col("hour"), 24), {hour: f"{hour:02d}" for hour in range(0, 24, 3)}),
        bar_chart("Through the season", by_day, dates),
    ]
