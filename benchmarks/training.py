"""Training with the default recipe, in rows a second. Half of every contender's steps are twice as long."""

import subprocess
import sys
from contextlib import closing
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from benchmarks.corpus import Corpus
from benchmarks.harness import Contender, rates
from benchmarks.peers.training import plain_step
from fastbird import host
from fastbird.devices.toolchain import choose_device
from fastbird.training.build import build_feed, build_step
from fastbird.training.job import Job
from fastbird.training.options import Options
from fastbird.training.profile import endless_batches, time_steps
from fastbird.training.world import World, joined_world

_WARM_UPS, _REPEATS = 2, 2  # the heap still grows after the first


def fastbird_training(shards: Path, steps: int, replay: bool = False, **options: Any) -> list[float]:
    job = Job(shards, Options(fold=None, **options))
    with joined_world(job.options.device) as world:
        feed, step = build_feed(job, world), build_step(job, world, False, job.options.micro_batch)
        with closing(endless_batches(job.plan, feed, world)) as fed:
            batches = repeat(next(fed)) if replay else fed
            seconds = [time_steps(step, batches, steps) for _ in range(_WARM_UPS + _REPEATS)]
    return [steps * job.recipe.batch_size / taken for taken in seconds[_WARM_UPS:]]


def beside_busy_processes(shards: Path, busy: int, threads: int) -> list[float]:
    """`quick` on a CPU."""
    torch.set_num_threads(threads)
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
    try:
        return fastbird_training(shards, 20, recipe="quick", device="cpu")
    finally:
        for process in others:
            process.kill()


def peak_gigabytes(shards: Path, **options: Any) -> float:
    fastbird_training(shards, 2, **options)
    return torch.cuda.max_memory_reserved() / 1e9


def peer_training(
    corpus: Corpus, steps: int, arch: str, batch_size: int, device: str, our_allocator: bool = True, **style: Any
) -> list[float]:
    if our_allocator:
        host.keep_freed_memory()
    world = World(choose_device(device))
    step = plain_step(corpus, arch, batch_size, host.cores(), world.device, **style)

    def run() -> int:
        for _ in range(steps):
            step()
        world.synchronize()
        return steps * batch_size

    return rates(run, _WARM_UPS + _REPEATS)[_WARM_UPS:]


def contenders(corpus: Corpus, steps: int, **setting: Any) -> dict[str, Contender]:
    """`setting` is arch, batch_size and device. `steps` is even."""
    ours = partial(fastbird_training, corpus.flac, steps, **setting)
    peer = partial(peer_training, corpus, steps, **setting)
    return {
        "fastbird": ours,
        "fastbird, replayed batches": partial(ours, replay=True),
        "(a) notebook": partial(peer, notebook=True),
        "(b) tuned": peer,
        "(b) channels-last": partial(peer, channels_last=True),
        "(b) channels-last, default allocator": partial(peer, channels_last=True, our_allocator=False),
        "(b) torch.compile": partial(peer, channels_last=True, compile_mode="default"),
    }
