"""Carrying out crops on the GPU: the host only copies bytes."""

import numpy as np
import torch
from torch import Tensor

from fastbird.errors import FastbirdError
from fastbird.feed.decoders import decode_flac, libflac, staging, upload
from fastbird.feed.flac_kernel import decode_into
from fastbird.feed.plan import Crops
from fastbird.feed.reader import CropReader

_SPARE_BYTES = 8


class TritonDecoder:
    """Decodes FLAC on the GPU. Its first batch must equal libFLAC's, on whatever card and driver this is."""

    def __init__(self, reader: CropReader, device: torch.device) -> None:
        self._reader = reader
        self._device = device
        self._proven = False

    def __call__(self, crops: Crops) -> Tensor:
        pcm, damaged = self._decode(crops)
        if not self._proven:
            self._compare(crops, pcm, damaged)
        if damaged.any():
            raise self._reader.data.damaged(int(crops.recording[damaged.argmax()]))
        return pcm

    def _decode(self, crops: Crops) -> tuple[Tensor, np.ndarray]:
        reader = self._reader
        device = self._device
        runs = reader.frame_runs(crops)
        ends = runs.bounds[:, -1].cumsum()
        begins = ends - runs.bounds[:, -1]
        content = staging(((int(ends[-1]) + _SPARE_BYTES + 3) // 4 * 4,), torch.uint8, device)
        flat = content.numpy()
        reader.for_each_row(
            len(ends),
            lambda row: reader.read_into(flat[begins[row] : ends[row]], crops.recording[row], runs.offset[row]),
        )
        pcm = torch.empty((len(ends), crops.window), dtype=torch.int16, device=device)
        bounds = upload(runs.bounds + begins[:, None], device)
        lengths = upload(np.stack([runs.samples, runs.skip, crops.length], axis=1), device)
        damaged = decode_into(pcm, content.to(device, non_blocking=True), bounds, lengths).any(dim=1)
        # Only the feed's thread waits, and only for its own stream: damage is known before the batch is used.
        damaged = damaged.to("cpu", non_blocking=True)
        if device.type == "cuda":
            copied = torch.cuda.Event(blocking=True)
            copied.record()
            copied.synchronize()
        return pcm, damaged.numpy()

    def _compare(self, crops: Crops, pcm: Tensor, damaged: np.ndarray) -> None:
        expected = decode_flac(self._reader, torch.device("cpu"), crops, libflac).numpy()
        in_crop = np.arange(crops.window) < crops.length[:, None]
        if damaged.any() or ((pcm.cpu().numpy() != expected) & in_crop).any():
            raise FastbirdError(
                "The GPU's FLAC decoder disagrees with the CPU's on this machine. "
                "Use --loader cpu, and please report it."
            )
        self._proven = True
