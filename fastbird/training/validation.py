"""Scoring the opening of each held-out recording with the averaged weights."""

from contextlib import closing

import numpy as np
import polars as pl
import torch

from fastbird import metrics
from fastbird.feed.loader import Feed
from fastbird.feed.plan import first_crops
from fastbird.feed.targets import Targets
from fastbird.network.classifier import Classifier
from fastbird.recipe.schema import TargetsSpec
from fastbird.scores import scores_frame
from fastbird.training.job import Job
from fastbird.training.scorer import NetworkScorer
from fastbird.training.world import World


class Validation:
    def __init__(self, job: Job, world: World, feed: Feed, network: Classifier, batch_size: int) -> None:
        self._job, self._world, self._feed = job, world, feed
        self._scorer = NetworkScorer(network, job.recipe, job.data.classes)
        self._crops = first_crops(job.validation, job.samples, job.recipe.window_samples)
        self._truth = Targets(job.data.index, job.data.classes, TargetsSpec())(self._crops)[0] > 0
        mine = np.array_split(job.validation, world.size)[world.rank]
        parts = (mine[start : start + batch_size] for start in range(0, len(mine), batch_size))
        self._plan = [first_crops(part, job.samples, job.recipe.window_samples) for part in parts]

    def probabilities(self) -> np.ndarray:
        """[recordings, C]. Ranks share the work, and all get the result."""
        scored = [torch.empty(0, self._truth.shape[1], device=self._world.device)]
        self._world.copy_from_leader(self._scorer.network.buffers())  # batch norm's statistics differ by rank
        with closing(self._feed.batches(self._plan)) as batches, self._world.autocast():
            scored += [self._scorer.probabilities(batch.inputs) for batch in batches]
        return np.concatenate(self._world.gathered(torch.cat(scored).cpu().numpy()))

    def metrics(self) -> dict[str, float | None]:
        return metrics.summary(self._truth, self.probabilities()) if len(self._truth) else {}

    def scores(self) -> pl.DataFrame:
        files, rate = self._job.data.index["file"].gather(self._job.validation), self._scorer.sample_rate
        rows = [(file, 0.0, length / rate) for file, length in zip(files, self._crops.length, strict=True)]
        return scores_frame(rows, self.probabilities(), self._scorer.classes)
