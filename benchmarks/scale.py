"""Start-up and memory with BirdCLEF 2021's 63,000 recordings and 1,000 hours, and a cold page cache."""

import os
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

RECORDINGS = 63_000
SECONDS_EACH = 57.2


def start_and_memory(shards: Path, out: Path) -> dict[str, float]:
    """Runs `train` up to its first step, then its feed for 200 batches."""
    import psutil
    import torch  # noqa: F401

    started = time.perf_counter()
    import fastbird
    from fastbird.training import train

    figures = {}

    def first_step(job, step, feed, *_):
        with closing(feed.batches(map(job.plan.crops, range(200)))) as batches:
            next(batches)
            figures["seconds_to_first_step"] = round(time.perf_counter() - started, 2)
            sum(1 for _ in batches)
        memory = psutil.Process().memory_info()
        figures["private_megabytes"] = round((memory.rss - memory.shared) / 1e6)
        figures["recordings"], figures["hours"] = len(job.data), round(job.data.summary()["hours"], 1)
        raise InterruptedError

    train._fit = first_step
    try:
        fastbird.train(shards, pretrained=False, batch_size=32, device="cpu", out=out)
    except InterruptedError:
        return figures
    raise AssertionError("training did not reach its first step")


def first_pass(shards: Path, cold: bool) -> list[float]:
    """Crops a second over 40 batches, with the tars in the page cache or dropped from it."""
    from fastbird.devices.toolchain import choose_device
    from fastbird.training.build import build_feed
    from fastbird.training.job import Job
    from fastbird.training.options import Options
    from fastbird.training.profile import endless_batches
    from fastbird.training.world import World

    job, world = Job(shards, Options(batch_size=32, fold=None)), World(choose_device("cpu"))
    os.sync()
    for path in shards.iterdir():
        with path.open("rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.read(1 << 24):
                    pass
    with closing(endless_batches(job.plan, build_feed(job, world), world)) as batches:
        started = time.perf_counter()
        return [sum(len(batch.inputs) for batch in islice(batches, 40)) / (time.perf_counter() - started)]
