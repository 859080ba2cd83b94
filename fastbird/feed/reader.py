"""Where a crop's bytes lie in the tars, and threads that read them."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fastbird.feed.plan import Crops
from fastbird.feed.pool import Pool
from fastbird.shards.codec import FRAME_SAMPLES, MAX_FRAME_BYTES, WAV_HEADER_BYTES


class FrameRuns(NamedTuple):
    """The run of whole FLAC frames that holds each crop."""

    offset: np.ndarray  # [B] of the first frame in its tar
    bounds: np.ndarray  # [B, frames + 1] bytes from `offset`; frames past the run's end are empty
    samples: np.ndarray  # [B] in the run
    skip: np.ndarray  # [B] samples before the crop


class CropReader:
    def __init__(self, data: Pool, threads: int) -> None:
        self.data = data
        self.threads = threads
        self.samples, self._tar, self._offset = (data.index[name].to_numpy() for name in ("samples", "shard", "offset"))
        self.checks_wav = True
        self._verified: set[tuple[int, int]] = set()
        self._files = [tar.open("rb", buffering=0) for tar in data.tars]
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="fastbird-read")

    def close(self) -> None:
        self._pool.shutdown()
        for file in self._files:
            file.close()

    def pcm_offsets(self, crops: Crops) -> np.ndarray:
        return self._offset[crops.recording] + WAV_HEADER_BYTES + 2 * crops.start

    def verify_once(self, recordings: np.ndarray) -> None:
        """WAV has no checksums of its own, so each recording is checked whole when it is first met."""
        places = zip(self._tar[recordings].tolist(), self._offset[recordings].tolist(), strict=True)
        new = {place: row for place, row in zip(places, recordings, strict=True) if place not in self._verified}
        if new:
            located = [self.data.locate(recording) for recording in new.values()]
            self.for_each_row(len(new), lambda at: deque(located[at][0].member(located[at][1]), maxlen=0))
            self._verified.update(new)

    def frame_runs(self, crops: Crops) -> FrameRuns:
        first, skip = np.divmod(crops.start, FRAME_SAMPLES)
        frames = -(-(skip + crops.length) // FRAME_SAMPLES)  # [B]
        wanted = np.minimum(np.arange(frames.max() + 1), frames[:, None])  # [B, frames + 1]
        offsets = self.data.frame_offsets(crops.recording, first[:, None] + wanted)
        bounds = offsets - offsets[:, :1]
        sizes = np.diff(bounds)
        implausible = ((sizes <= 0) & (np.diff(wanted) > 0) | (sizes > MAX_FRAME_BYTES)).any(axis=1)
        if implausible.any():
            raise self.data.damaged(int(crops.recording[implausible.argmax()]))
        samples = np.minimum(frames * FRAME_SAMPLES, self.samples[crops.recording] - first * FRAME_SAMPLES)
        return FrameRuns(self._offset[crops.recording] + offsets[:, 0], bounds, samples, skip)

    def read_into(self, buffer: np.ndarray, recording: int, offset: int) -> None:
        if os.preadv(self._files[self._tar[recording]].fileno(), [buffer.data], offset) != buffer.nbytes:
            raise self.data.damaged(recording)

    def for_each_row(self, rows: int, work: Callable[[int], object]) -> None:
        """Threads take rows as they become free. One task each keeps the cost per row low."""
        remaining = iter(range(rows))

        def drain() -> None:
            for row in remaining:
                work(row)

        tasks = [self._pool.submit(drain) for _ in range(self.threads)]
        # Wait for all before raising, so that no thread still writes to the caller's buffer.
        for error in [task.exception() for task in tasks]:
            if error is not None:
                raise error
