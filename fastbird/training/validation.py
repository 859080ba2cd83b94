"""Scoring the held-out recordings with the EMA weights."""

from contextlib import closing

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fastbird import metrics
from fastbird.augment.noises import snr_gain
from fastbird.feed import crop_ranges
from fastbird.feed.loader import Feed
from fastbird.feed.plan import Crops, crops_at
from fastbird.feed.targets import Targets
from fastbird.files.scores import scores_frame
from fastbird.intervals import repeated
from fastbird.labels.metadata import NO_BIRD
from fastbird.models.network_scorer import NetworkScorer
from fastbird.network.classifier import Classifier
from fastbird.recipe.schema import TargetsSpec
from fastbird.training.job import Job
from fastbird.training.world import World


class Validation:
    def __init__(self, job: Job, world: World, feed: Feed, network: Classifier, batch_size: int) -> None:
        self._job = job
        self._world = world
        self._feed = feed
        self._batch_size = batch_size
        self._scorer = NetworkScorer(network, job.recipe, job.classes)
        self._pool = job.sources.pool
        self._window = job.recipe.window_samples
        targets = job.recipe.targets
        self._labels = Targets(self._pool, job.sources.roles, job.data.classes, TargetsSpec(classes=targets.classes))
        self._counted = np.isin(job.classes, targets.scored or job.classes)
        every = crop_ranges.labelled(self._pool, 0, self._window)
        held_out = every.where(np.isin(every.recording, job.validation))
        self._is_timed = job.data.spans is not None
        starts = (held_out.earliest + held_out.latest) // 2 if self._is_timed else held_out.earliest
        self._first_windows = self._crops(*np.unique([held_out.recording, starts], axis=1))

    def metrics(self) -> dict[str, float | None]:
        if not len(self._job.validation):
            return {}
        ways = {
            "openings": self._on_first_windows,
            "recordings": self._on_recordings,
            "soundscapes": self._on_soundscapes,
        }
        truth, scores = ways["openings" if self._is_timed else self._job.recipe.validation.crops]()
        return metrics.summary(truth[:, self._counted], scores[:, self._counted])

    def out_of_fold(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """A scores table of the held-out recordings' first windows, and their labels."""
        truth, scores = self._on_first_windows()
        crops = self._first_windows
        classes = np.array(self._job.classes)
        times = np.stack([crops.start, crops.start + crops.length], axis=1) / self._pool.sample_rate
        files = self._pool.index["file"].gather(crops.recording)
        table = scores_frame(
            [(file, *pair) for file, pair in zip(files, times.tolist(), strict=True)], scores, self._job.classes
        )
        labels = pl.Series("label", [";".join(classes[row]) or NO_BIRD for row in truth], pl.String)
        return table, table.select("file", "start", "end", labels)

    def _on_first_windows(self) -> tuple[np.ndarray, np.ndarray]:
        return self._truth(self._first_windows), self._probabilities(self._first_windows)

    def _on_recordings(self) -> tuple[np.ndarray, np.ndarray]:
        """A recording's score is its maximum over windows."""
        windows = self._all_windows()
        firsts = np.unique(windows.recording, return_index=True)[1]
        return self._truth(self._first_windows), np.maximum.reduceat(self._probabilities(windows), firsts)

    def _on_soundscapes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each recording's likeliest call, in background noise at each of the recipe's levels."""
        windows = self._all_windows()
        calls = self._job.sources.annotations.calls
        if calls:
            starts = self._pool.origins[windows.recording] + windows.start
            ratings = calls.values[calls.nearest(starts, starts + windows.length)]
        else:
            ratings = -windows.start  # the opening
        order = np.lexsort((-ratings, windows.recording))
        best = order[np.unique(windows.recording[order], return_index=True)[1]]
        chosen = self._crops(windows.recording[best], windows.start[best])
        backgrounds = self._crops(*self._job.sources.noise(seed=0, to_validate=True).at(np.arange(len(best))))
        truths = []
        scores = []
        for snr_db in self._job.recipe.validation.snr_db:
            truths.append(self._truth(chosen))
            scores.append(self._probabilities(chosen, backgrounds, snr_db))
        if self._job.recipe.targets.classes == "any-call":  # which has no other class to rank against
            truths.append(np.zeros_like(truths[0]))
            scores.append(self._probabilities(backgrounds))
        return np.concatenate(truths), np.concatenate(scores)

    def _all_windows(self) -> Crops:
        samples = self._pool.samples[self._job.validation]
        place, number = repeated(-(-samples // self._window))
        starts = np.minimum(number * self._window, np.maximum(samples[place] - self._window, 0))
        return self._crops(self._job.validation[place], starts)

    def _crops(self, recordings: np.ndarray, starts: np.ndarray) -> Crops:
        return crops_at(recordings, starts, self._pool.samples, self._window)

    def _truth(self, crops: Crops) -> np.ndarray:
        return self._labels(crops).targets > 0

    def _probabilities(self, crops: Crops, noise: Crops | None = None, snr_db: float = 0.0) -> np.ndarray:
        """The scores [crops, C], each crop laid in its `noise` if there is one. Ranks share the work."""
        world = self._world
        sides = [crops, noise] if noise else [crops]
        mine = np.array_split(np.arange(len(crops.start)), world.size)[world.rank]
        parts = (mine[start : start + self._batch_size] for start in range(0, len(mine), self._batch_size))
        plan = (
            self._crops(*np.concatenate([(side.recording[rows], side.start[rows]) for side in sides], axis=1))
            for rows in parts
        )
        scored = [torch.empty(0, len(self._job.classes), device=world.device)]
        world.copy_from_leader(self._scorer.network.buffers())  # batch norm's statistics differ by rank
        with closing(self._feed.batches(plan)) as batches, world.autocast():
            for batch in batches:
                windows = _in_noise(batch.inputs, snr_db) if noise else batch.inputs
                scored.append(self._scorer.on_device(windows)["probabilities"])
        return np.concatenate(world.gathered(torch.cat(scored).cpu().numpy()))


def _in_noise(rows: Tensor, snr_db: float) -> Tensor:
    calls, noise = rows.chunk(2)
    return calls + noise * snr_gain(calls, noise, snr_db)
