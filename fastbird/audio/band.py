"""A band of frequencies, as users give it and as boxes suggest it."""

import math
import re
from typing import NamedTuple

import polars as pl

from fastbird import limits
from fastbird.errors import FastbirdError

_USUAL_RATES = (8_000, 16_000, 32_000, 48_000, 96_000, 192_000, 256_000, 384_000, 500_000)
_PASSBAND = 0.9  # of half the sample rate; the resampler's filter rolls off above
_MARGIN = 1.25


class Band(NamedTuple):
    low_hz: float
    high_hz: float

    @classmethod
    def parse(cls, given: str | tuple[float, float]) -> "Band":
        if isinstance(given, str):
            edge = r"\s*(\d+(?:\.\d+)?)\s*(k?)(?:hz)?\s*"
            found = re.fullmatch(f"{edge}-{edge}", given.lower())
            low, low_unit, high, high_unit = found.groups() if found else ("0", "", "0", "")
            low_unit = low_unit or (high_unit if float(low) < float(high) else "")  # as in 15-120k
            given = float(low) * (1000 if low_unit else 1), float(high) * (1000 if high_unit else 1)
        if len(given) != 2 or not 0 <= given[0] < given[1] <= limits.SAMPLE_RATES[1] / 2:
            raise FastbirdError("--band must be LOW-HIGH in Hz, as in 30-200 or 15k-120k, and end by 250k.")
        return cls(*map(float, given))

    @classmethod
    def around(cls, boxes: pl.DataFrame, top_hz: float) -> "Band | None":
        """With a margin, the band of nearly all of each class's `low_hz` and `high_hz`; or None if no box has any."""
        with_hz = boxes.filter(pl.col("high_hz") > pl.col("low_hz"))
        if with_hz.is_empty():
            return None
        edges = with_hz.group_by("label").agg(
            pl.quantile("low_hz", 0.05, "lower"), pl.quantile("high_hz", 0.95, "higher")
        )
        low, high = edges.select(pl.min("low_hz") / _MARGIN, pl.max("high_hz") * _MARGIN).row(0)
        return cls(_two_digits(low), min(_two_digits(high), top_hz))

    @property
    def sample_rate(self) -> int:
        """The lowest usual one that holds it."""
        return next((rate for rate in _USUAL_RATES if self.high_hz <= _PASSBAND * rate / 2), _USUAL_RATES[-1])

    def __str__(self) -> str:
        return f"{math.floor(self.low_hz)}-{math.floor(self.high_hz)}"


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
