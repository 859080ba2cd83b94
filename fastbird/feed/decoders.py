"""Carrying out crops on the CPU. Every decoder gives the same samples."""

import io
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastbird.feed.plan import Crops
from fastbird.feed.reader import CropReader, FrameRuns
from fastbird.shards.codec import FLAC_HEADER_BYTES, flac_header

# Crops to [B, window] 16-bit values on the device. What follows a short crop in its row is undefined.
Decoder = Callable[[Crops], Tensor]


def staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory to copy from. torch recycles a pinned block only once its copy has finished."""
    if device.type == "cuda":
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    # NumPy asks for huge pages. A large block from torch is faulted in anew for every batch.
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def read_wav(reader: CropReader, device: torch.device, crops: Crops) -> Tensor:
    if reader.checks_wav:
        reader.verify_once(crops.recording)
    pcm = staging((len(crops.start), crops.window), torch.int16, device)
    rows = pcm.numpy()
    offsets = reader.pcm_offsets(crops)
    reader.for_each_row(
        len(rows), lambda row: reader.read_into(rows[row, : crops.length[row]], crops.recording[row], offsets[row])
    )
    return pcm.to(device, non_blocking=True)


def flac_file(reader: CropReader, crops: Crops, runs: FrameRuns, row: int) -> np.ndarray:
    """A row's run of frames, with a header that makes it a FLAC file."""
    content = np.empty(FLAC_HEADER_BYTES + runs.bounds[row, -1], np.uint8)
    content.data[:FLAC_HEADER_BYTES] = flac_header(reader.data.sample_rate, int(runs.samples[row]))
    reader.read_into(content[FLAC_HEADER_BYTES:], crops.recording[row], runs.offset[row])
    return content


def dr_flac(content: bytes) -> np.ndarray:
    """The fast CPU decoder. It leaves out a frame that fails its CRC."""
    import miniaudio

    try:
        return np.frombuffer(miniaudio.flac_read_s16(content).samples, np.int16)
    except miniaudio.DecodeError:
        return np.empty(0, np.int16)


def libflac(content: bytes) -> np.ndarray:
    """The reference decoder, against which the GPU's first batch is checked."""
    import soundfile

    with soundfile.SoundFile(io.BytesIO(content)) as file:
        # Otherwise soundfile seeks after reading, and these frames are not numbered from 0.
        file.seekable = lambda: False
        try:
            return file.read(file.frames, "int16")
        except soundfile.LibsndfileError:
            return np.empty(0, np.int16)


def decode_flac(
    reader: CropReader, device: torch.device, crops: Crops, decode: Callable[[bytes], np.ndarray] = dr_flac
) -> Tensor:
    pcm = staging((len(crops.start), crops.window), torch.int16, device)
    rows = pcm.numpy()
    runs = reader.frame_runs(crops)

    def decode_row(row: int) -> None:
        samples = decode(flac_file(reader, crops, runs, row).tobytes())
        if len(samples) != runs.samples[row]:
            raise reader.data.damaged(int(crops.recording[row]))
        rows[row, : crops.length[row]] = samples[runs.skip[row] :][: crops.length[row]]

    reader.for_each_row(len(rows), decode_row)
    return pcm.to(device, non_blocking=True)
