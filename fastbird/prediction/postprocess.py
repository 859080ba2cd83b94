"""Post-processing. It is handed one file at a time, so nothing can cross into another."""

from collections.abc import Sequence

import numpy as np

from fastbird.recipe import postprocessing as specs


def postprocessed(
    scores: np.ndarray, steps: Sequence[specs.PostprocessSpec], classes: Sequence[str], stride: int = 1
) -> np.ndarray:
    """Apply the steps to scores [rows, ..., C]. A row's neighbours lie `stride` rows away, one row's length."""
    for step in steps:
        if isinstance(step, specs.BoostSpec):
            scores = np.minimum(scores * np.where(np.isin(classes, step.classes), step.factor, 1), 1)
        elif isinstance(step, specs.SpreadSpec):
            detected = scores >= step.threshold
            near = np.zeros(scores.shape, bool)
            for distance in range(stride, min(stride * step.windows + 1, len(scores)), stride):
                near[distance:] |= detected[:-distance]
                near[:-distance] |= detected[distance:]
            scores = np.minimum(np.where(near, scores * step.factor, scores), 1)
        elif isinstance(step, specs.NeighboursSpec):
            total = scores.copy()
            counts = np.ones_like(scores)
            for here, there in ((np.s_[stride:], np.s_[:-stride]), (np.s_[:-stride], np.s_[stride:])):
                total[here] += scores[there]
                counts[here] += 1
            scores = total / counts
        elif isinstance(step, specs.FileMaximumSpec):
            scores = scores * scores.max(axis=0)
    return scores.astype(np.float32, copy=False)


def decided(scores: np.ndarray, steps: Sequence[specs.PostprocessSpec]) -> np.ndarray:
    """[rows, C] as a yes or a no."""
    rule = next((step for step in steps if isinstance(step, specs.ThresholdSpec)), specs.ThresholdSpec())
    return (scores >= rule.value) & (scores.max(axis=1, keepdims=True) >= rule.nocall)
