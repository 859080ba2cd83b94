"""`batches`: the feed of `train`, for a training loop of the user's own."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from fastbird.batch import Batch
from fastbird.files.folders import PathLike
from fastbird.options import checks_options
from fastbird.training.build import build_feed
from fastbird.training.job import Job
from fastbird.training.options import Options
from fastbird.training.world import joined_world


@checks_options(Options)
def batches(data: PathLike | None = None, **options: Any) -> Generator[Batch, None, None]:
    """The batches of waveforms that `train` would start from, with the same options."""
    job = Job(data, Options(**options))
    with joined_world(job.options.device) as world, closing(build_feed(job, world)) as feed:
        yield from feed.batches(job.plan.crops(step, world.rank, world.size) for step in range(job.steps))
