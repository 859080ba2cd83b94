"""Class-balanced draws: how often an epoch should draw from each crop range."""

import numpy as np

from fastbird.feed.crop_ranges import CropRanges
from fastbird.feed.plan import Crops
from fastbird.feed.targets import Targets
from fastbird.recipe.schema import PlanSpec

_RANGES_AT_ONCE = 2048


def draws_an_epoch(ranges: CropRanges, targets: Targets, spec: PlanSpec, window: int) -> np.ndarray:
    """[ranges]. A range goes by the rarest class that it holds, and one with no class is drawn once."""
    crops = Crops(ranges.recording, ranges.earliest, ranges.length, window)
    count = len(crops.start)
    parts = np.array_split(np.arange(count), 1 + count // _RANGES_AT_ONCE)
    marks = [(part, *targets.verdicts(crops.where(part)).present.nonzero()) for part in parts]
    rows = np.concatenate([part[within] for part, within, _ in marks])
    _, classes, sizes = np.unique(np.concatenate([each for *_, each in marks]), return_inverse=True, return_counts=True)
    shares = sizes**spec.balance / (sizes**spec.balance).sum()
    wanted = np.maximum(shares * sizes.sum(), spec.least_crops)  # crops of each class
    draws = np.zeros(count)
    np.maximum.at(draws, rows, (wanted / sizes)[classes])
    return np.where(draws > 0, draws, 1)
