"""The competitions' metrics. `truth` is [rows, classes] of bool, and `scores` has the same shape."""

from collections.abc import Sequence

import numpy as np

_PADDING_ROWS = 5
_ROWS_AT_ONCE = 1024

ByClass = dict[str, list[float | None]]


def _at_least(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """How many of the sorted `values` reach each level."""
    return len(values) - np.searchsorted(values, levels)


def average_precision(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """The average precision of one class, or None if it has no positive."""
    _, hits, detections = precision_curve(truth, scores)
    return float((hits / detections).mean()) if truth.any() else None


def roc_auc(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """The ROC-AUC of one class, or None unless it has both a positive and a negative."""
    if truth.all() or not truth.any():
        return None
    negatives = np.sort(scores[~truth])
    positives = scores[truth]
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def lrap(truth: np.ndarray, scores: np.ndarray) -> float:
    """Label-ranking average precision. As in scikit-learn, a row with no label scores 1."""
    total = float((~truth.any(axis=1)).sum())
    for first in range(0, len(truth), _ROWS_AT_ONCE):
        labels, values = (np.ascontiguousarray(part[first : first + _ROWS_AT_ONCE]) for part in (truth, scores))
        rows, classes = labels.nonzero()
        reached = values[rows] >= values[rows, classes, None]  # [positives, classes]
        total += ((reached & labels[rows]).sum(axis=1) / reached.sum(axis=1) / labels.sum(axis=1)[rows]).sum()
    return float(total / len(truth))


def best_classes(scores: np.ndarray) -> np.ndarray:
    """`argmax` of each row, without the whole copy that NumPy makes of a table stored by column."""
    parts = np.array_split(scores, 1 + len(scores) // _ROWS_AT_ONCE)
    return np.concatenate([part.argmax(axis=1) for part in parts])


def precision_curve(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For one class, each positive's score from the lowest, and the hits and detections at that threshold."""
    levels = np.sort(scores[truth])
    return levels, _at_least(levels, levels), _at_least(np.sort(scores), levels)


def top1(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """The share of labelled rows whose best class is one of their labels."""
    labelled = truth.any(axis=1)
    return float(truth[np.arange(len(truth)), best_classes(scores)][labelled].mean()) if labelled.any() else None


def row_f1(truth: np.ndarray, detected: np.ndarray) -> float:
    """Mean F1 of each row's label set, where no bird is a label too."""
    sizes = truth.sum(axis=1) + detected.sum(axis=1)
    return float(np.where(sizes == 0, 1, 2 * (truth & detected).sum(axis=1) / np.maximum(sizes, 1)).mean())


def of_class(
    truth: np.ndarray, scores: np.ndarray, known: np.ndarray | None, number: int
) -> tuple[np.ndarray, np.ndarray]:
    """One class's truth and scores, where the truth is known."""
    rows = slice(None) if known is None or known[:, number].all() else known[:, number]
    return truth[:, number][rows], scores[:, number][rows]


def by_class(truth: np.ndarray, scores: np.ndarray, known: np.ndarray | None = None) -> ByClass:
    ones = np.ones(_PADDING_ROWS, bool)
    found: ByClass = {"roc_auc": [], "average_precision": [], "padded_average_precision": []}
    for number in range(truth.shape[1]):
        labels, values = of_class(truth, scores, known, number)
        found["roc_auc"].append(roc_auc(labels, values))
        found["average_precision"].append(average_precision(labels, values))
        found["padded_average_precision"].append(average_precision(np.append(labels, ones), np.append(values, ones)))
    return found


def without_unknown(scores: np.ndarray, known: np.ndarray | None) -> np.ndarray:
    """Scores in which an unknown cell can neither outrank another nor be a detection."""
    return scores if known is None or known.all() else np.where(known, scores, np.float32(-1))


def summary(
    truth: np.ndarray,
    scores: np.ndarray,
    known: np.ndarray | None = None,
    threshold: float = 0.5,
    classes: ByClass | None = None,
) -> dict[str, float | None]:
    """Every metric, over the cells that are `known`. Means skip the classes for which a metric is undefined."""
    classes = classes or by_class(truth, scores, known)
    ranked = without_unknown(scores, known)
    has_rivals = truth.shape[1] > 1  # a lone class is always first
    return {
        "roc_auc": _mean(classes["roc_auc"]),
        "cmap": _mean(classes["average_precision"]),
        "padded_cmap": _mean(classes["padded_average_precision"]),
        "lrap": lrap(truth, ranked),
        "top1": top1(truth, ranked) if has_rivals else None,
        "row_f1": row_f1(truth, ranked >= threshold),
    }


def _mean(values: Sequence[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None
