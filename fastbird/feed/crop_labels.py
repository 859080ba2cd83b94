"""What a pool's labels say of each crop: for every class, present, absent or unknown."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from fastbird.feed.plan import Crops
from fastbird.feed.pool import Pool
from fastbird.intervals import repeated
from fastbird.labels.folder_names import is_reviewed_clip
from fastbird.labels.knowledge import Knowledge
from fastbird.labels.recordings import origins
from fastbird.labels.taxonomy import class_numbers

_APART_SECONDS = 1.0  # between recordings on the axis of timed labels, so that none runs into the next


class Verdicts(NamedTuple):
    """Each is [crops, classes] of bool. A class that is known, and neither present nor secondary, is absent."""

    present: np.ndarray
    secondary: np.ndarray  # heard somewhere in the recording, perhaps not in the crop
    known: np.ndarray


class CropLabels:
    """Labels stay sparse, so that memory follows the recordings and not recordings times classes."""

    def __init__(self, pool: Pool, classes: Sequence[str]) -> None:
        self._pool = pool
        index = pool.index
        self.is_timed = np.array([data.spans is not None for data in pool.sets])[pool.set_of]  # [recordings]
        self._primary = _marks(index.select(pl.concat_list("primary")).to_series(), classes)
        self._secondary = _marks(index["secondary"], classes)
        self._absent = _marks(index["absent"], classes)
        self._doubted = _marks(index["unknown"], classes) + _labels_of_twins(index, self._primary + self._secondary)
        self._has_label = (index["primary"].is_not_null() | (index["secondary"].list.len() > 0)).to_numpy()
        self._speaks_only_for_named = ~self._has_label & (index["absent"].list.len() > 0).to_numpy()
        # A focal recording is taken to hold no bird but its own. Other labels know only their own set's classes.
        self._speaks_for_unlisted = ~self.is_timed & ~is_reviewed_clip(index["file"]).to_numpy()
        self._listed = np.array([np.isin(classes, data.classes) for data in pool.sets])  # [sets, classes]
        self._gaps_are_absent = np.array([data.manifest.labelling == "gaps absent" for data in pool.sets])
        self._origins = pool.origins / pool.sample_rate + _APART_SECONDS * np.arange(len(index))
        spans = [self._on_axis(number) for number, data in enumerate(pool.sets) if data.spans is not None]
        self._timed = Knowledge(pl.concat(spans), classes) if spans else None

    def of_species(self, crops: Crops) -> Verdicts:
        recordings = crops.recording
        sets = self._pool.set_of[recordings]
        present = self._primary[recordings].toarray()
        secondary = self._secondary[recordings].toarray()
        known = ~self._speaks_only_for_named[recordings, None] & ~self._doubted[recordings].toarray()
        known |= present | secondary | self._absent[recordings].toarray()
        if self._timed:
            rows = self.is_timed[recordings]
            starts = self._origins[recordings[rows]] + crops.start[rows] / self._pool.sample_rate
            ends = starts + crops.length[rows] / self._pool.sample_rate
            present[rows], known[rows] = self._timed.of(starts, ends, self._gaps_are_absent[sets[rows]])
            secondary[rows] = False
        known &= self._listed[sets] | self._speaks_for_unlisted[recordings, None]
        return Verdicts(present, secondary, known)

    def of_any_call(self, crops: Crops) -> Verdicts:
        """For a detector's one class. A focal recording's bird counts, be it a class or not."""
        present, _, known = self.of_species(crops)
        has_bird = present.any(axis=1) | (self._has_label & ~self.is_timed)[crops.recording]
        is_settled = has_bird | (known | ~self._listed[self._pool.set_of[crops.recording]]).all(axis=1)
        is_settled &= has_bird | ~self._speaks_only_for_named[crops.recording]
        return Verdicts(has_bird[:, None], np.zeros((len(has_bird), 1), bool), is_settled[:, None])

    def _on_axis(self, number: int) -> pl.DataFrame:
        rows = self._pool.recordings(number)
        places = pl.DataFrame({"file": self._pool.index["file"].gather(rows), "origin": self._origins[rows]})
        spans = places.join(self._pool.sets[number].verdicts, "file")
        return spans.with_columns(pl.col("start", "end") + pl.col("origin"))


def _marks(lists: pl.Series, classes: Sequence[str]) -> csr_array:
    """[recordings, classes] of bool, from each recording's list of labels."""
    counts = lists.list.len().to_numpy().astype(np.int64)
    rows, _ = repeated(counts)
    numbers = class_numbers(lists.filter(counts > 0).explode(), classes) if counts.any() else rows
    is_class = numbers >= 0
    return csr_array((is_class[is_class], (rows[is_class], numbers[is_class])), (len(counts), len(classes)), bool)


def _labels_of_twins(index: pl.DataFrame, labels: csr_array) -> csr_array:
    """For each recording, the labels of all that are the same recording, or parts of it. None of those is absent."""
    found = csr_array(labels.shape, dtype=bool)
    for values in origins(index):
        rows = (values.is_not_null() & values.is_duplicated()).arg_true().to_numpy()
        if len(rows):
            groups = values.gather(rows).rank("dense").to_numpy() - 1
            members = csr_array((np.ones(len(rows), bool), (rows, groups)), (len(values), groups.max() + 1))
            found += members @ (members.T @ labels)
    return found
