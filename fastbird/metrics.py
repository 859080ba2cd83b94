"""The competitions' metrics. `truth` is [rows, classes] of bool, and `scores` has the same shape."""

from collections.abc import Sequence

import numpy as np

_PADDING_ROWS = 5

ByClass = dict[str, list[float | None]]


def _at_least(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """How many of the sorted `values` reach each level."""
    return len(values) - np.searchsorted(values, levels)


def _precisions(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Precision at the score of each positive; tied scores count together."""
    positives = np.sort(scores[truth])
    return _at_least(positives, positives) / _at_least(np.sort(scores), positives)


def average_precision(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """Of one class, or None if it has no positive."""
    return float(_precisions(truth, scores).mean()) if truth.any() else None


def roc_auc(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """Of one class, or None unless it has both a positive and a negative."""
    if truth.all() or not truth.any():
        return None
    negatives, positives = np.sort(scores[~truth]), scores[truth]
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def lrap(truth: np.ndarray, scores: np.ndarray) -> float:
    """Label-ranking average precision. As in scikit-learn, a row with no label scores 1."""
    labelled = np.flatnonzero(truth.any(axis=1))
    total = sum(_precisions(truth[row], scores[row]).mean() for row in labelled)
    return float((total + len(truth) - len(labelled)) / len(truth))


def top1(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """The share of labelled rows whose best class is one of their labels."""
    labelled = truth.any(axis=1)
    return (
        float(truth[np.arange(len(truth)), scores.argmax(axis=1)][labelled].mean())
        if labelled.any()
        else None
    )


def row_f1(truth: np.ndarray, detected: np.ndarray) -> float:
    """Mean F1 of each row's label set, where no bird is a label too."""
    sizes = truth.sum(axis=1) + detected.sum(axis=1)
    return float(np.where(sizes == 0, 1, 2 * (truth & detected).sum(axis=1) / np.maximum(sizes, 1)).mean())


def by_class(truth: np.ndarray, scores: np.ndarray) -> ByClass:
    columns = [(truth[:, at].copy(), scores[:, at].copy()) for at in range(truth.shape[1])]
    ones = np.ones(_PADDING_ROWS, bool)
    return {
        "roc_auc": [roc_auc(*column) for column in columns],
        "average_precision": [average_precision(*column) for column in columns],
        "padded_average_precision": [
            average_precision(np.append(labels, ones), np.append(values, ones)) for labels, values in columns
        ],
    }


def summary(
    truth: np.ndarray, scores: np.ndarray, threshold: float = 0.5, classes: ByClass | None = None
) -> dict[str, float | None]:
    """Every metric. Means skip the classes for which a metric is undefined."""
    classes = classes or by_class(truth, scores)
    return {
        "roc_auc": _mean(classes["roc_auc"]),
        "cmap": _mean(classes["average_precision"]),
        "padded_cmap": _mean(classes["padded_average_precision"]),
        "lrap": lrap(truth, scores),
        "top1": top1(truth, scores),
        "row_f1": row_f1(truth, scores >= threshold),
    }


def _mean(values: Sequence[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None
