"""Carrying out crops with NVIDIA DALI: it decodes on the CPU, then crops and converts on the device."""

from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from torch import Tensor

from fastbird.feed.decoders import decode_flac, flac_file
from fastbird.feed.plan import Crops
from fastbird.feed.reader import CropReader


class DaliDecoder:
    """Decodes with DALI. The plan enters through external sources, because its own reader takes whole recordings."""

    def __init__(self, reader: CropReader, device: torch.device) -> None:
        self._reader = reader
        self._device = device
        self._window = 1
        self._pipeline: Any = self._build(1, self._window)  # a DALI for another CUDA fails here, before training

    def __call__(self, crops: Crops) -> Tensor:
        rows = len(crops.start)
        runs = self._reader.frame_runs(crops)
        if self._pipeline is None or rows > self._pipeline.max_batch_size or crops.window != self._window:
            self._pipeline = self._build(rows, crops.window)
            self._window = crops.window
        files: list[Any] = [None] * rows

        def read(row: int) -> None:
            files[row] = flac_file(self._reader, crops, runs, row)

        self._reader.for_each_row(rows, read)
        try:
            (samples,) = self._pipeline.run(files=files, skips=runs.skip[:, None].astype(np.int32))
        except RuntimeError:
            self._pipeline = None
            decode_flac(self._reader, torch.device("cpu"), crops)  # names the recording, if damage is the cause
            raise
        return torch.from_dlpack(samples.as_tensor())

    def _build(self, rows: int, window: int) -> Pipeline:
        on_gpu = self._device.type == "cuda"
        device_id = (self._device.index or 0) if on_gpu else None
        # The feed's thread already runs ahead, so DALI keeps no queue of its own.
        pipeline = Pipeline(rows, self._reader.threads, device_id, prefetch_queue_depth=1, exec_dynamic=True)
        with pipeline:
            files = fn.external_source(name="files", dtype=types.UINT8, ndim=1, no_copy=True)
            skips = fn.external_source(name="skips", dtype=types.INT32, ndim=1)
            pcm, _ = fn.decoders.audio(files, dtype=types.INT16, downmix=True)
            pcm = pcm.gpu() if on_gpu else pcm
            pipeline.set_outputs(
                fn.slice(pcm, start=skips, shape=[window], axes=[0], out_of_bounds_policy="pad", dtype=types.FLOAT)
            )
        pipeline.build()
        return pipeline
