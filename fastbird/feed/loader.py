"""The feed: crops in, batches on the device out, prepared ahead on a thread and a side stream."""

import importlib.util
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fastbird import host
from fastbird.audio.windows import fill_out
from fastbird.batch import Batch
from fastbird.devices import toolchain
from fastbird.errors import FastbirdError, first_line
from fastbird.feed.decoders import Decoder, decode_flac, dr_flac, libflac, read_wav, upload
from fastbird.feed.plan import Crops
from fastbird.feed.pool import Pool
from fastbird.feed.reader import CropReader
from fastbird.feed.targets import Targets
from fastbird.shards.codec import FULL_SCALE

_COPY_THREADS = 3  # with the prefetching thread, 4 on the host
_BATCHES_AHEAD = 2


def choose_loader(requested: str, device: torch.device, codec: str) -> str:
    suits_triton = device.type == "cuda" and codec == "flac"
    if requested == "auto":
        return "triton" if suits_triton and not toolchain.triton_problem(device) else "cpu"
    if requested == "triton" and not suits_triton:
        raise FastbirdError("--loader triton needs a CUDA device and FLAC shards. Use --loader cpu.")
    if requested == "triton" and (problem := toolchain.triton_problem(device)):
        raise FastbirdError(f"{problem}; or use --loader cpu.")
    if requested == "dali" and codec != "flac":
        raise FastbirdError("--loader dali needs FLAC shards; WAV needs no decoding. Use --loader cpu.")
    if requested == "dali" and not _is_installed("nvidia", "nvidia.dali"):
        raise FastbirdError("--loader dali needs Linux, and fastbird installed with its [dali] extra.")
    return requested


def _is_installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


class Feed:
    def __init__(
        self, data: Pool, targets: Targets, device: torch.device, loader: str, threads: int | None = None
    ) -> None:
        self.device = device
        self.loader = loader
        only_copies = loader == "triton" or data.codec == "wav"
        self.threads = threads or (min(_COPY_THREADS, host.cores()) if only_copies else host.cores())
        self._reader = CropReader(data, self.threads)
        self._decode = _decoder(loader, self._reader, device)
        self._targets = targets
        self._scales = (1 / (FULL_SCALE * data.index["gain"].to_numpy())).astype(np.float32)
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def as_in_later_epochs(self) -> None:
        """For timing: leave out the check that each WAV recording gets once."""
        self._reader.checks_wav = False

    def close(self) -> None:
        self._reader.close()

    def load(self, crops: Crops) -> Batch:
        """One batch, on the current thread and stream."""
        waveforms = self._waveforms(crops)
        labels = self._targets(crops)
        fields = {name: upload(array, self.device) for name, array in labels._asdict().items() if array is not None}
        every = Batch(waveforms, **fields)  # type: ignore[arg-type]
        noise_from = len(waveforms) - crops.noise
        own = noise_from - crops.soundscapes
        return every.map(lambda rows: rows[:own])._replace(
            noise=waveforms[noise_from:] if crops.noise else None,
            soundscapes=every.map(lambda rows: rows[own:noise_from]) if crops.soundscapes else None,
        )

    def batches(self, plan: Iterable[Crops]) -> Generator[Batch, None, None]:
        """The plan's batches, loaded ahead. Close this generator if you leave it early."""
        if self._stream is None:
            yield from host.prefetched(map(self.load, plan), _BATCHES_AHEAD)
            return
        with closing(host.prefetched(map(self._load_aside, plan), _BATCHES_AHEAD)) as loaded:
            for batch, ready in loaded:
                consumer = torch.cuda.current_stream(self.device)
                consumer.wait_event(ready)
                for tensor in batch:  # the soundscapes are views of these
                    if isinstance(tensor, Tensor):
                        tensor.record_stream(consumer)
                yield batch

    def _load_aside(self, crops: Crops) -> tuple[Batch, torch.cuda.Event]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return self.load(crops), torch.cuda.current_stream().record_event()

    def _waveforms(self, crops: Crops) -> Tensor:
        """[B, window] float32 at the source's level, with short crops repeated as `fill_out` does."""
        pcm = self._decode(crops)
        short = np.flatnonzero(crops.length < crops.window)
        scales = self._scales[crops.recording, None]
        if self.device.type == "cpu":
            # NumPy converts and scales in one pass, and leaves torch's threads to the training step.
            rows = pcm.numpy()
            waveforms = np.empty(pcm.shape, np.float32)
            for row in short:
                rows[row] = fill_out(rows[row, : crops.length[row]], crops.window)
            return torch.from_numpy(np.multiply(rows, scales, out=waveforms))
        if len(short):
            which = upload(short, self.device)
            lengths = upload(crops.length[short, None], self.device)
            pcm[which] = pcm[which[:, None], torch.arange(crops.window, device=self.device) % lengths]
        return pcm * upload(scales, self.device)


def _decoder(loader: str, reader: CropReader, device: torch.device) -> Decoder:
    if loader == "triton":
        from fastbird.feed.triton_decoder import TritonDecoder

        return TritonDecoder(reader, device)
    if loader == "dali":
        return _dali_decoder(reader, device)
    if reader.data.codec == "wav":
        return partial(read_wav, reader, device)
    # A bare checkout on a GPU machine may have only the reference decoder.
    return partial(decode_flac, reader, device, decode=dr_flac if _is_installed("miniaudio") else libflac)


def _dali_decoder(reader: CropReader, device: torch.device) -> Decoder:
    try:
        from fastbird.feed.dali_decoder import DaliDecoder

        return DaliDecoder(reader, device)
    except (ImportError, OSError, RuntimeError) as error:
        raise FastbirdError(
            f"DALI does not start ({first_line(error)}). It must be built for torch's CUDA ({torch.version.cuda}): "
            "nvidia-dali-cuda120 is for 12.x and nvidia-dali-cuda130 for 13.x. Or leave out --loader dali."
        ) from error
