"""Each member's share of an ensemble: equal, given, or fitted on out-of-fold scores."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl
import scipy.optimize
from scipy.special import softmax

from fastbird.analysis.truth import by_window
from fastbird.errors import FastbirdError
from fastbird.files.folders import inside
from fastbird.files.runs import OUT_OF_FOLD_LABELS
from fastbird.files.scores import KEY_COLUMNS
from fastbird.labels.reading import read_timed
from fastbird.labels.taxonomy import Names, Taxon
from fastbird.models.run import Run

log = logging.getLogger(__name__)

_SMALLEST_SHARE = 1e-3


def shares_of(runs: Sequence[Run], weights: Sequence[float] | str | None) -> list[float]:
    if weights == "fit":
        return _fitted(runs)
    given = np.ones(len(runs)) if weights is None else np.array([] if isinstance(weights, str) else weights, float)
    if given.shape != (len(runs),) or not (np.isfinite(given) & (given > 0)).all():
        raise FastbirdError(f"--weights must be fit, or {len(runs)} positive numbers: one for each run.")
    return (given / given.sum()).tolist()


def _fitted(runs: Sequence[Run]) -> list[float]:
    """Shares fitted on out-of-fold scores. Runs of one recipe pool their scores, and split one share."""
    if empty := [run for run in runs if run.out_of_fold.is_empty()]:
        raise FastbirdError(f"--weights fit needs out-of-fold scores, and {empty[0].path} has none. Give numbers.")
    classes = runs[0].classes
    recipes = [run.recipe for run in runs]
    kinds = list(dict.fromkeys(recipes))
    keys = ["file", "start"]  # an opening is as long as its recipe's window
    pooled = [
        pl.concat(run.out_of_fold.select(*KEY_COLUMNS, *classes) for run in runs if run.recipe == kind)
        .group_by(keys)
        .mean()
        for kind in kinds
    ]
    common = pooled[0].select(KEY_COLUMNS).sort(keys)
    for scores in pooled[1:]:
        common = common.join(scores, keys, "semi", maintain_order="left")
    if common.is_empty():
        raise FastbirdError("--weights fit needs recordings that every recipe held out. Train them on the same folds.")
    stacked = np.stack(
        [common.select(keys).join(scores, keys, maintain_order="left")[classes].to_numpy() for scores in pooled]
    )
    names = Names(dict.fromkeys(classes, Taxon()))
    labels = [read_timed(inside(run.path, OUT_OF_FOLD_LABELS), names) for run in runs if run.recipe == kinds[0]]
    spans = pl.concat(part.spans for part in labels).join(common, "file", "semi")
    merged = labels[0]._replace(spans=spans, files=spans["file"].unique().to_list())
    table = common.hstack(pl.DataFrame(stacked[0], classes, orient="row")).with_row_index("row")
    aligned = by_window(table.drop("row"), merged, None, merged.files)
    rows = aligned.places.join(table, KEY_COLUMNS, maintain_order="left")["row"].to_numpy()
    log.info("Fitting the shares of %d recipes on %d out-of-fold rows", len(kinds), len(rows))
    fitted = best_blend(stacked[:, rows], aligned.truth, aligned.known)
    return [float(fitted[kinds.index(recipe)]) / recipes.count(recipe) for recipe in recipes]


def best_blend(scores: np.ndarray, truth: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """[members, rows, C] to the [members] shares whose blend has the least cross-entropy where `known`."""
    given_to_truth = np.where(truth, scores, 1 - scores.astype(np.float64)).clip(1e-7)
    given_to_truth = given_to_truth[:, np.ones_like(truth) if known is None else known]
    found = scipy.optimize.minimize(
        lambda logits: -np.log(softmax(logits) @ given_to_truth).sum() / len(truth), np.zeros(len(scores))
    )
    shares = softmax(found.x).clip(_SMALLEST_SHARE)
    return shares / shares.sum()
