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
from fastbird.files.scores import KEY_COLUMNS, scores_frame
from fastbird.intervals import repeated
from fastbird.labels.knowledge import Known, label_columns
from fastbird.models.frames import Readings
from fastbird.models.network_scorer import NetworkScorer
from fastbird.models.scorer import ROW_SECONDS
from fastbird.network.classifier import Classifier
from fastbird.recipe.schema import TargetsSpec
from fastbird.training.job import Job
from fastbird.training.world import World

_FEWEST_SAMPLED_ROWS = 2000


class Validation:
    def __init__(self, job: Job, world: World, feed: Feed, network: Classifier, batch_size: int) -> None:
        self._job = job
        self._world = world
        self._feed = feed
        self._batch_size = batch_size
        self._scorer = NetworkScorer(network, job.recipe, job.classes, embedder=job.embedder)
        self._pool = job.sources.pool
        self._window = job.recipe.window_samples
        targets = job.recipe.targets
        self._labels = Targets(self._pool, job.sources.roles, job.data.classes, TargetsSpec(classes=targets.classes))
        self._counted = np.isin(job.classes, targets.scored or job.classes)
        number = job.sources.validation_set
        self._is_timed = self._pool.sets[number].spans is not None
        # Copies of one audio count once, and so does each call, since no two rows overlap.
        is_first_copy = self._pool.index["audio_hash"].gather(job.validation).is_first_distinct().to_numpy()
        self._recordings = np.sort(job.validation[is_first_copy])
        # Timed labels judge a model that reads frames on the rows that `predict` gives.
        row = ROW_SECONDS * self._pool.sample_rate if self._is_timed and self._scorer.reads_frames else self._window
        every = (crop_ranges.tiled if self._is_timed else crop_ranges.labelled)(self._pool, number, row)
        held_out = every.where(np.isin(every.recording, self._recordings))
        rows = Crops(held_out.recording, held_out.earliest, held_out.length, row)
        self._rows = rows.where(np.any(self._truth(rows).known, axis=1)) if self._is_timed else rows

    def metrics(self) -> dict[str, float | None]:
        if not len(self._rows.start):
            return {}
        ways = {"openings": self._on_rows, "recordings": self._on_recordings, "soundscapes": self._on_soundscapes}
        (truth, known), scores = ways["openings" if self._is_timed else self._job.recipe.validation.crops]()
        return metrics.summary(truth[:, self._counted], scores[:, self._counted], known[:, self._counted])

    def out_of_fold(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """A scores table and its labels: of each held-out recording's first window, or of all timed windows."""
        crops = self._rows
        times = np.stack([crops.start, crops.start + crops.length], axis=1) / self._pool.sample_rate
        files = self._pool.index["file"].gather(crops.recording)
        places = [(file, *pair) for file, pair in zip(files, times.tolist(), strict=True)]
        table = scores_frame(places, self._probabilities(crops), self._job.classes)
        return table, table.select(KEY_COLUMNS).hstack(label_columns(self._truth(crops), self._job.classes))

    def _on_rows(self) -> tuple[Known, np.ndarray]:
        """Long timed recordings would take longer than the epoch, so an even sample of their windows stands in."""
        count = len(self._rows.start)
        most = max(len(self._job.plan.labelled), _FEWEST_SAMPLED_ROWS) if self._is_timed else count
        crops = self._rows.where(np.linspace(0, count, min(count, most), endpoint=False).astype(np.int64))
        return self._truth(crops), self._probabilities(crops)

    def _on_recordings(self) -> tuple[Known, np.ndarray]:
        """A recording's score is its maximum over windows."""
        windows = self._all_windows()
        firsts = np.unique(windows.recording, return_index=True)[1]
        return self._truth(self._rows), np.maximum.reduceat(self._probabilities(windows), firsts)

    def _on_soundscapes(self) -> tuple[Known, np.ndarray]:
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
        recordings, starts, _ = self._job.sources.noise(seed=0, to_validate=True).at(np.arange(len(best)))
        backgrounds = self._crops(recordings, starts)
        levels = self._job.recipe.validation.snr_db
        truths = [self._truth(chosen)] * len(levels)
        scores = [self._probabilities(chosen, backgrounds, snr_db) for snr_db in levels]
        if self._job.recipe.targets.classes == "any-call":  # which has no other class to rank against
            truths.append(Known(np.zeros_like(truths[0].present), np.ones_like(truths[0].known)))
            scores.append(self._probabilities(backgrounds))
        return Known(*map(np.concatenate, zip(*truths, strict=True))), np.concatenate(scores)

    def _all_windows(self) -> Crops:
        samples = self._pool.samples[self._recordings]
        place, number = repeated(-(-samples // self._window))
        starts = np.minimum(number * self._window, np.maximum(samples[place] - self._window, 0))
        return self._crops(self._recordings[place], starts)

    def _crops(self, recordings: np.ndarray, starts: np.ndarray) -> Crops:
        return crops_at(recordings, starts, self._pool.samples, self._window)

    def _truth(self, crops: Crops) -> Known:
        """A secondary species may or may not be in a window, unless that holds the whole recording."""
        present, secondary, known = self._labels.verdicts(crops)
        is_whole = (crops.length == self._pool.samples[crops.recording])[:, None]
        return Known(present | (secondary & is_whole), known & (present | ~secondary | is_whole))

    def _probabilities(self, crops: Crops, noise: Crops | None = None, snr_db: float = 0.0) -> np.ndarray:
        """The scores [crops, C], each crop laid in its `noise` if there is one. Ranks share the work."""
        world = self._world
        crops, spans = self._in_context(crops) if crops.window < self._window else (crops, None)
        sides = [crops, noise] if noise else [crops]
        mine = np.array_split(np.arange(len(crops.start)), world.size)[world.rank]
        parts = [mine[start : start + self._batch_size] for start in range(0, len(mine), self._batch_size)]
        plan = (_joined([side.where(rows) for side in sides]) for rows in parts)
        scored = [torch.empty(0, len(self._job.classes), device=world.device if spans is None else "cpu")]
        world.copy_from_leader(self._scorer.network.buffers())  # batch norm's statistics differ by rank
        with closing(self._feed.batches(plan)) as batches, world.autocast():
            for batch, rows in zip(batches, parts, strict=True):
                windows = _in_noise(batch.inputs, snr_db) if noise else batch.inputs
                if spans is None:
                    scored.append(self._scorer.on_device(windows)["probabilities"])
                else:
                    readings = Readings(np.arange(len(rows)), spans[rows])
                    scored.append(torch.from_numpy(self._scorer.rows_of(windows, readings)["probabilities"]))
        return np.concatenate(world.gathered(torch.cat(scored).cpu().numpy()))

    def _in_context(self, rows: Crops) -> tuple[Crops, np.ndarray]:
        """A window around each row, and the row's span [rows, 2] in seconds from that window's centre."""
        latest = np.maximum(self._pool.samples[rows.recording] - self._window, 0)
        starts = np.clip(rows.start - (self._window - rows.window) // 2, 0, latest)
        spans = np.stack([rows.start, rows.start + rows.length], axis=1) - starts[:, None] - self._window / 2
        return self._crops(rows.recording, starts), spans / self._pool.sample_rate


def _joined(parts: list[Crops]) -> Crops:
    recordings, starts, lengths = np.concatenate([part[:3] for part in parts], axis=1)
    return Crops(recordings, starts, lengths, parts[0].window)


def _in_noise(rows: Tensor, snr_db: float) -> Tensor:
    calls, noise = rows.chunk(2)
    return calls + noise * snr_gain(calls, noise, snr_db)
