"""Several shard sets as one list of recordings, laid end to end on one axis of samples."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError
from fastbird.shards.shardset import ShardSet


class Pool:
    def __init__(self, sets: Sequence[ShardSet]) -> None:
        self.sets = sets
        first = sets[0].manifest
        self.codec = first.codec
        self.sample_rate = first.sample_rate
        for data in sets[1:]:
            if (data.manifest.codec, data.manifest.sample_rate) != (self.codec, self.sample_rate):
                raise FastbirdError(
                    f"{data.path} is stored unlike {sets[0].path}. Shard it with --codec {self.codec} "
                    f"--sample-rate {self.sample_rate}."
                )
        self.tars = [tar for data in sets for tar in data.tars]
        first_tars = np.cumsum([0, *(len(data.tars) for data in sets)])
        self.index = pl.concat(
            data.index.with_columns(pl.col("shard") + int(tar)) for data, tar in zip(sets, first_tars, strict=False)
        )
        self.set_of = np.repeat(np.arange(len(sets)), [len(data) for data in sets])  # [recordings]
        self.samples = self.index["samples"].to_numpy()
        self.origins = self.samples.cumsum() - self.samples  # of each recording on the axis
        self._first_frames = self.index["first_frame"].to_numpy()

    def recordings(self, number: int) -> np.ndarray:
        return np.flatnonzero(self.set_of == number)

    def locate(self, recording: int) -> tuple[ShardSet, int]:
        number = self.set_of[recording]
        return self.sets[number], int(recording - np.searchsorted(self.set_of, number))

    def damaged(self, recording: int) -> FastbirdError:
        data, row = self.locate(recording)
        return data.damaged(row)

    def frame_offsets(self, recordings: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """[B, n] frames of [B] recordings, to their offsets in their members."""
        places = self._first_frames[recordings, None] + frames
        offsets = np.empty(frames.shape, np.int64)
        for number in np.unique(self.set_of[recordings]):
            rows = self.set_of[recordings] == number
            offsets[rows] = self.sets[number].frame_offsets[places[rows]]
        return offsets

    def placed(self, number: int, table: pl.DataFrame) -> pl.DataFrame:
        """A set's table of file, start and end, with `recording` added and its times on the axis."""
        rows = self.recordings(number)
        places = {"file": self.index["file"].gather(rows), "recording": rows}
        table = table.join(pl.DataFrame(places), "file", maintain_order="left")
        recordings = table["recording"].to_numpy()
        start, end = (np.rint(table[name].to_numpy() * self.sample_rate).astype(np.int64) for name in ("start", "end"))
        start = start.clip(0, self.samples[recordings] - 1)
        end = end.clip(start + 1, self.samples[recordings])  # a point lasts one sample
        return table.with_columns(start=self.origins[recordings] + start, end=self.origins[recordings] + end)
