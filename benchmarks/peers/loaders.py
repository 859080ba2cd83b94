"""Loaders of random 5 s crops. Each yields (float32 waveforms [B, samples], labels [B]) without end."""

import io
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks.corpus import WINDOW, Corpus

Batches = Iterator[tuple[Tensor, Tensor]]


def _start(length: int) -> int:
    return random.randint(0, max(0, length - WINDOW))


def whole_file(path: Path) -> np.ndarray:
    samples = soundfile.read(path, dtype="float32")[0]
    return samples[_start(len(samples)) :][:WINDOW]


def seeking(source: Path | io.BytesIO) -> np.ndarray:
    with soundfile.SoundFile(source) as file:
        file.seek(_start(file.frames))
        return file.read(WINDOW, "float32")


def memory_mapped(path: Path) -> np.ndarray:
    samples = np.load(path, mmap_mode="r")
    return np.multiply(samples[_start(len(samples)) :][:WINDOW], np.float32(1 / 32768))


def _filled(crop: np.ndarray) -> np.ndarray:
    return crop if len(crop) == WINDOW else np.resize(crop, WINDOW)


class Crops(Dataset):
    def __init__(self, paths: list[Path], labels: list[int], read: Callable[[Path], np.ndarray]) -> None:
        self.paths, self.labels, self.read = paths, labels, read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return _filled(self.read(self.paths[index])), self.labels[index]


def _options(workers: int, device: torch.device) -> dict[str, Any]:
    # Forked, as they are by default on Linux; this process was spawned and would pass that on.
    context = "fork" if workers else None
    return {"num_workers": workers, "pin_memory": device.type == "cuda", "multiprocessing_context": context}


def from_files(crops: Crops, batch_size: int, workers: int, device: torch.device, collate: Any = None) -> Any:
    sampler = RandomSampler(crops, num_samples=10**9)
    return iter(DataLoader(crops, batch_size, sampler=sampler, collate_fn=collate, **_options(workers, device)))


def notebook(corpus: Corpus, batch_size: int, workers: int, device: torch.device) -> Batches:
    return from_files(Crops(corpus.oggs, corpus.labels, whole_file), batch_size, workers, device)


def tuned(corpus: Corpus, batch_size: int, workers: int, device: torch.device) -> Batches:
    return from_files(Crops(corpus.oggs, corpus.labels, seeking), batch_size, workers, device)


def decoded(corpus: Corpus, batch_size: int, workers: int, device: torch.device) -> Batches:
    return from_files(Crops(corpus.arrays, corpus.labels, memory_mapped), batch_size, workers, device)


def decoded_in_process(corpus: Corpus, batch_size: int, workers: int, device: torch.device) -> Batches:
    return decoded(corpus, batch_size, 0, device)


def _crop_of_sample(sample: dict[str, bytes]) -> tuple[np.ndarray, int]:
    return _filled(seeking(io.BytesIO(sample["flac"]))), 0


def webdataset_pipeline(corpus: Corpus, batch_size: int, workers: int, device: torch.device) -> Batches:
    import webdataset

    samples = webdataset.WebDataset(corpus.tars, resampled=True, shardshuffle=False).shuffle(100)
    return iter(DataLoader(samples.map(_crop_of_sample), batch_size, **_options(workers, device)))


def dali_pipeline(corpus: Corpus, batch_size: int, workers: int, device: torch.device) -> Batches:
    from nvidia.dali import Pipeline, fn, math, types

    with Pipeline(batch_size, workers, device.index if device.type == "cuda" else None) as pipeline:
        encoded = fn.readers.webdataset(paths=corpus.tars, ext=["flac"], random_shuffle=True, initial_fill=100)
        samples, _ = fn.decoders.audio(encoded, downmix=True)
        anchor = fn.random.uniform(range=(0, 1))
        start = fn.cast(anchor * math.max(samples.shape()[0] - WINDOW, 0), dtype=types.INT32)
        crops = fn.slice(samples, start=fn.stack(start), shape=[WINDOW], axes=[0], out_of_bounds_policy="pad")
        pipeline.set_outputs(crops.gpu() if device.type == "cuda" else crops)
    while True:
        yield torch.from_dlpack(pipeline.run()[0].as_tensor()), torch.zeros(batch_size)
