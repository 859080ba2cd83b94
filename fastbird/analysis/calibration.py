"""From verdicts on clips to the score at which a detection is right with a wanted probability.

It is a logistic regression on the logit of the score. Verdicts are often split cleanly by a score, where the plain
fit has no finite answer, so the likelihood has Firth's penalty. The interval is that likelihood's profile.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy.optimize import brentq, minimize, minimize_scalar
from scipy.special import expit, log_expit, logit
from scipy.stats import chi2

from fastbird.analysis.truth import Aligned

FEWEST_VERDICTS = 20
FEWEST_OF_EACH = 3
_DROP = chi2.ppf(0.95, 1) / 2  # of the log likelihood, at the ends of a 95% interval
_EDGE = 1e-6  # of scores, so that their logits are finite
_LOG_SLOPES = -8, 6
_COLUMNS = {
    "label": pl.String,
    "threshold": pl.Float32,
    "threshold_low": pl.Float32,
    "threshold_high": pl.Float32,
    "probability": pl.Float32,
    "right": pl.Int64,
    "wrong": pl.Int64,
    "note": pl.String,
}


def calibrated_thresholds(aligned: Aligned, classes: Sequence[str], probability: float) -> pl.DataFrame:
    rows = []
    for number, name in enumerate(classes):
        is_right, scores = aligned.of_class(number)
        counts = {"label": name, "probability": probability, "right": is_right.sum(), "wrong": (~is_right).sum()}
        rows.append(counts | threshold_for(is_right, scores, probability))
    return pl.DataFrame(rows, _COLUMNS)


def threshold_for(is_right: np.ndarray, scores: np.ndarray, probability: float) -> dict[str, Any]:
    if len(is_right) < FEWEST_VERDICTS:
        return {"note": f"under {FEWEST_VERDICTS} verdicts"}
    if min(is_right.sum(), (~is_right).sum()) < FEWEST_OF_EACH:
        kind = "wrong: review lower scores" if is_right.mean() > 0.5 else "right"
        return {"note": f"under {FEWEST_OF_EACH} are {kind}"}
    levels = logit(scores.astype(np.float64).clip(_EDGE, 1 - _EDGE))
    if not np.ptp(levels):
        return {"note": "all scores are equal"}

    def cost(intercept: float, slope: float) -> float:
        return -_penalised_likelihood(intercept + slope * levels, levels, is_right)

    best = minimize(lambda both: cost(*both), [0.0, 0.0], method="Nelder-Mead", options={"xatol": 1e-7, "fatol": 1e-10})
    intercept, slope = best.x
    if slope <= 0:
        return {"note": "higher scores are no more often right"}
    wanted = logit(probability)
    threshold = (wanted - intercept) / slope
    if threshold > levels.max():
        return {"note": "no reviewed score reaches the probability"}

    def beyond_interval(level: float) -> float:
        """Above 0 where no slope fits well enough with this threshold."""
        fit = minimize_scalar(lambda log: cost(wanted - np.exp(log) * level, np.exp(log)), bounds=_LOG_SLOPES)
        return fit.fun - best.fun - _DROP

    def end_towards(edge: float) -> float:
        is_bounded = beyond_interval(edge) > 0 > beyond_interval(threshold)
        return expit(brentq(beyond_interval, threshold, edge)) if is_bounded else float(edge > 0)

    interval = {"threshold_low": end_towards(logit(_EDGE)), "threshold_high": end_towards(logit(1 - _EDGE))}
    if threshold < levels.min():  # nothing is known below
        lowest = float(scores.min())
        raised = {name: max(end, lowest) for name, end in interval.items()}
        return raised | {"threshold": lowest, "note": "the lowest reviewed score"}
    return interval | {"threshold": expit(threshold)}


def _penalised_likelihood(logits: np.ndarray, levels: np.ndarray, is_right: np.ndarray) -> float:
    """The log likelihood, plus half the log determinant of the Fisher information."""
    weights = expit(logits) * expit(-logits) + 1e-300
    determinant = weights.sum() * (weights * np.square(levels - np.average(levels, weights=weights))).sum()
    return log_expit(np.where(is_right, logits, -logits)).sum() + np.log(max(determinant, 1e-300)) / 2
