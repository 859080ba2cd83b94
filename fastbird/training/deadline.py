"""A time limit for `train`, such as a notebook's."""

import math
import re
import time

from fastbird.errors import FastbirdError

_UNITS = {"h": 3600, "m": 60, "s": 1}
_DURATION = r"(\d+(?:\.\d+)?)([hms])"
_SPARE_SHARE = 0.01  # for starting Python, and for leaving
_SPARE_STRETCHES = 2  # the next one, and a validation and checkpoint after it


class OutOfTimeError(Exception):
    """Training stopped for its time limit, and has saved a checkpoint."""


class Deadline:
    def __init__(self, limit: str | float | None) -> None:
        self._asked = time.monotonic()
        self._end = self._asked + (1 - _SPARE_SHARE) * (math.inf if limit is None else _seconds(limit))
        self._longest_stretch = 0.0

    def is_near(self) -> bool:
        """Whether to stop now, going by the longest that it has taken to ask again."""
        now = time.monotonic()
        self._longest_stretch = max(self._longest_stretch, now - self._asked)
        self._asked = now
        return now + _SPARE_STRETCHES * self._longest_stretch > self._end


def _seconds(limit: str | float) -> float:
    if isinstance(limit, str) and re.fullmatch(f"({_DURATION})+", limit):
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION, limit))
    if isinstance(limit, str) or not limit > 0:
        raise FastbirdError(f"--time-limit must be a time with its unit, as in 11h or 8h30m; not {limit!r}.")
    return limit
