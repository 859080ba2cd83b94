"""Detection histories, site by occasion, in the wide form that R's unmarked reads."""

from datetime import date, timedelta

import numpy as np
import polars as pl

from fastbird import limits
from fastbird.errors import FastbirdError


class Occasions:
    """Stretches of so many `days`, the same at every site."""

    def __init__(
        self, effort: pl.DataFrame, sites: pl.Series, days: int, first_day: date | None, last_day: date | None
    ) -> None:
        dates = effort["date"].sort()
        self.first_day = first_day or dates[0]
        self.last_day = last_day or dates[-1]
        self.sites = sites
        self._days = days
        if (self.last_day - self.first_day).days > limits.SEASON_DAYS:
            raise FastbirdError(
                f"The audio runs from {self.first_day} to {self.last_day}, so a clock may be wrong. "
                "Choose the season with --first-day and --last-day."
            )
        firsts = pl.date_range(self.first_day, self.last_day, f"{days}d", eager=True)
        self.table = pl.DataFrame({"first_day": firsts}).with_row_index("occasion", 1)
        ends = pl.min_horizontal(pl.col("first_day") + timedelta(days - 1), pl.lit(self.last_day))
        self.table = self.table.with_columns(last_day=ends)
        self.hours = self._summed(effort, "hours_analysed")  # [sites, occasions]

    def history(self, counts: pl.DataFrame) -> pl.DataFrame:
        """From one species' `windows` by `site` and `date`."""
        blocks = {"y": (self._summed(counts, "windows") > 0, pl.Int8), "effort": (self.hours.round(7), pl.Float64)}
        columns = [
            pl.Series(f"{name}.{number}", values, nan_to_null=True).cast(kind)
            for name, (block, kind) in blocks.items()
            for number, values in enumerate(np.where(self.hours > 0, block, np.nan).T, start=1)
        ]
        return pl.DataFrame([self.sites, *columns])

    def _summed(self, rows: pl.DataFrame, column: str) -> np.ndarray:
        site = pl.col("site").cast(pl.Enum(self.sites)).to_physical()
        occasion = (pl.col("date") - self.first_day).dt.total_days() // self._days
        total = np.zeros((len(self.sites), self.table.height))
        np.add.at(total, tuple(rows.select(site, occasion).to_numpy().T), rows[column].to_numpy())
        return total
