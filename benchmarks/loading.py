"""Loaders, in crops a second: from files to float32 batches on the device."""

import importlib.util
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from benchmarks.corpus import Corpus
from benchmarks.harness import Contender, drain, rates
from benchmarks.peers import loaders
from fastbird import host
from fastbird.devices.toolchain import choose_device
from fastbird.training.build import build_feed
from fastbird.training.job import Job
from fastbird.training.options import Options
from fastbird.training.profile import endless_batches
from fastbird.training.world import World

_REPEATS = 3


def has_dali() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def fastbird_loader(shards: Path, loader: str, batch_size: int, device: str, seconds: float) -> list[float]:
    job, world = (Job(shards, Options(batch_size=batch_size, loader=loader, fold=None)), World(choose_device(device)))
    with closing(endless_batches(job.plan, build_feed(job, world), world)) as batches:
        inputs = (batch.inputs for batch in batches)
        next(inputs)
        return rates(partial(drain, inputs, seconds, world.synchronize), 1 + _REPEATS)[1:]


def peer_loader(name: str, corpus: Corpus, batch_size: int, device: str, seconds: float) -> list[float]:
    host.keep_freed_memory()
    world = World(choose_device(device))
    batches = getattr(loaders, name)(corpus, batch_size, host.cores(), world.device)
    inputs = (waveforms.to(world.device, non_blocking=True) for waveforms, _ in batches)

    def rounds_of_batches() -> int:
        # Workers deliver in bursts of one batch each, so only whole rounds are counted.
        rounds = (range(sum(len(next(inputs)) for _ in range(host.cores()))) for _ in iter(int, 1))
        return drain(rounds, seconds, world.synchronize)

    return rates(rounds_of_batches, 1 + _REPEATS)[1:]


def contenders(corpus: Corpus, batch_size: int, device: str, seconds: float) -> dict[str, Contender]:
    ours = {"fastbird, FLAC": (corpus.flac, "auto")}
    peers = {
        "(a) notebook": "notebook",
        "(b) seeking Ogg": "tuned",
        "(c) .npy, workers": "decoded",
        "(c) .npy, no workers": "decoded_in_process",
    }
    if corpus.wav:
        ours["fastbird, WAV"] = corpus.wav, "auto"
    if importlib.util.find_spec("webdataset"):
        peers["(d) webdataset"] = "webdataset_pipeline"
    else:
        print("webdataset is not installed, so peer (d) is not measured")
    if has_dali():
        ours["fastbird, --loader dali"] = corpus.flac, "dali"
        peers["(e) DALI"] = "dali_pipeline"
    setting = batch_size, device, seconds
    return {name: partial(fastbird_loader, *ours[name], *setting) for name in ours} | {
        name: partial(peer_loader, peers[name], corpus, *setting) for name in peers
    }


def kernel_milliseconds(shards: Path, batch_size: int) -> list[float]:
    """The GPU's time to decode one batch whose bytes are on it already."""
    from fastbird.feed import triton_decoder

    job, world = Job(shards, Options(batch_size=batch_size, fold=None)), World(choose_device("cuda"))
    decode, calls = triton_decoder.decode_into, []
    triton_decoder.decode_into = lambda *arguments: calls.append(arguments) or decode(*arguments)
    build_feed(job, world).load(job.plan.crops(0))

    def twenty() -> int:
        for _ in range(20):
            decode(*calls[0])
        torch.cuda.synchronize()
        return 20

    return [1000 / rate for rate in rates(twenty, 1 + _REPEATS)[1:]]
