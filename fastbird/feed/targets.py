"""Each crop's targets and weights."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fastbird.feed.plan import Crops
from fastbird.recipe.schema import TargetsSpec


class Targets:
    """Labels stay sparse, so that memory follows the recordings and not recordings times classes."""

    def __init__(self, index: pl.DataFrame, classes: Sequence[str], spec: TargetsSpec) -> None:
        number = pl.element().cast(pl.Enum(classes)).to_physical()
        listed = index.select(pl.concat_list("primary", "secondary").list.eval(number)).to_series()
        # Padded with -1, which lands in a spare last column.
        self._labels = np.full((index.height, int(listed.list.len().to_numpy().max())), -1, np.int32)
        given = np.arange(self._labels.shape[1]) < listed.list.len().to_numpy()[:, None]
        self._labels[given] = listed.explode().to_numpy()
        self._class_count, self._secondary = len(classes), spec.secondary

    def __call__(self, crops: Crops) -> tuple[np.ndarray, np.ndarray]:
        """Targets and weights, both [B, C] float32."""
        labels = self._labels[crops.recording]
        targets = np.zeros((len(labels), self._class_count + 1), np.float32)
        np.put_along_axis(targets, labels[:, 1:], self._secondary, axis=1)
        np.put_along_axis(targets, labels[:, :1], 1, axis=1)
        return np.ascontiguousarray(targets[:, :-1]), np.ones((len(labels), self._class_count), np.float32)
