"""Real audio for an export's checks."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import soxr
import torch

from fastbird.feed import crop_ranges
from fastbird.feed.loader import Feed
from fastbird.feed.plan import CropPlan, Draws
from fastbird.feed.pool import Pool
from fastbird.feed.targets import Targets
from fastbird.labels.taxonomy import ANY_CALL
from fastbird.models.scorer import Scorer
from fastbird.recipe.schema import TargetsSpec
from fastbird.shards.shardset import ShardSet


class Sample(NamedTuple):
    windows: np.ndarray  # [N, window_samples]
    truth: np.ndarray  # [N, C] bool
    known: np.ndarray | None = None


def sample_of(data: ShardSet, scorer: Scorer, count: int, recordings: np.ndarray | None = None) -> Sample:
    """Random crops as `scorer` takes them, spread evenly over the chosen `recordings`."""
    pool = Pool([data])
    window = -(-scorer.window_samples * pool.sample_rate // scorer.sample_rate)
    every = crop_ranges.labelled(pool, 0, window)
    chosen = every if recordings is None else every.where(np.isin(every.recording, recordings))
    is_detector = scorer.classes == [ANY_CALL]
    spec = TargetsSpec(classes="any-call" if is_detector else "species")
    targets = Targets(pool, ["main"], data.classes if is_detector else scorer.classes, spec)
    with closing(Feed(pool, targets, torch.device("cpu"), "cpu")) as feed:
        batch = feed.load(CropPlan(Draws(chosen, seed=0), window, count).crops(0))
    windows = batch.inputs.numpy()
    if pool.sample_rate != scorer.sample_rate:
        windows = np.stack([soxr.resample(row, pool.sample_rate, scorer.sample_rate) for row in windows])
    return Sample(
        np.ascontiguousarray(windows[:, : scorer.window_samples]), batch.targets.numpy() > 0, batch.weights.numpy() > 0
    )
