"""`profile`: time the loader alone, training alone and both together, and name the bottleneck."""

import resource
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import count, cycle, repeat
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from fastbird import host
from fastbird.batch import Batch
from fastbird.errors import FastbirdError
from fastbird.feed.loader import Feed
from fastbird.feed.plan import CropPlan
from fastbird.files.folders import PathLike, atomic
from fastbird.options import checks_options
from fastbird.training.build import build_feed, build_step
from fastbird.training.job import Job
from fastbird.training.options import Options
from fastbird.training.step import Step
from fastbird.training.world import World, joined_world

_LOADER_SECONDS = 2.0
_FEWEST_BATCHES = 6  # twice what the feed holds
_MOST_SETTLING_ROUNDS = 6
_SETTLED_SHARE = 0.02  # of the batches' pages, that are touched for the first time
_NOTABLE_DATA_COST = 0.1


@dataclass(frozen=True)
class Profile:
    device: str
    loader: str
    threads: int
    loader_crops_per_s: float
    replay_rows_per_s: float | None = None  # training on batches that are on the device already
    train_rows_per_s: float | None = None
    rows_per_step: int | None = None
    micro_batch: int | None = None
    network_pass: str | None = None  # plain, compiled or fused
    stage_ms: dict[str, float] = field(default_factory=dict)  # of a mean step, each stage waited for
    bottleneck: str | None = None
    advice: str | None = None

    def summary(self) -> dict[str, Any]:
        return asdict(self)


@checks_options(Options)
def profile(
    data: PathLike | None = None,
    *,
    loader_only: bool = False,
    steps: PositiveInt | None = None,
    trace: PathLike | None = None,
    **options: Any,
) -> Profile:
    """Measure what `train` would do with the same `options`, from random weights and saving no run.

    On a CPU a timed step is one micro-batch. `trace` names a new Chrome trace file, of two more steps.
    """
    job = Job(data, Options(**options))
    if trace and (loader_only or Path(trace).exists() or not Path(trace).parent.is_dir()):
        raise FastbirdError("--trace takes a new file in an existing folder, and does not go with --loader-only.")
    with joined_world(job.options.device) as world, closing(build_feed(job, world)) as feed:
        feed.as_in_later_epochs()
        result = Profile(device_name(world.device), feed.loader, feed.threads, _loader_rate(job.plan, feed, world))
        if loader_only:
            return result
        step = build_step(job, world, starting_weights=False, micro_batch=job.options.micro_batch)
        on_gpu = world.device.type == "cuda"
        steps = steps or (40 if on_gpu else 4)
        rows = job.recipe.batch_size if on_gpu else step.micro_batch * world.size
        plan = replace(job.plan, batch_size=rows)

        replayed = cycle([feed.load(plan.crops(number, world.rank, world.size)) for number in range(2)])
        time_steps(step, replayed, 2)
        replay_seconds = time_steps(step, replayed, steps)
        stage_ms = _stage_times(step, replayed, steps if on_gpu else 2)
        with closing(endless_batches(plan, feed, world)) as batches:
            time_steps(step, repeat(next(batches)), 1)  # the feed fills meanwhile
            train_seconds = time_steps(step, batches, steps)
            if trace:
                _write_trace(step, batches, Path(trace))
        result = replace(
            result,
            replay_rows_per_s=rows * steps / replay_seconds,
            train_rows_per_s=rows * steps / train_seconds,
            rows_per_step=rows,
            micro_batch=step.micro_batch,
            network_pass=step.network_pass,
            stage_ms=stage_ms,
        )
        bottleneck, advice = diagnose(result, job, world)
        return replace(result, bottleneck=bottleneck, advice=advice)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {host.cores()} cores"


def endless_batches(plan: CropPlan, feed: Feed, world: World) -> Generator[Batch, None, None]:
    return feed.batches(plan.crops(number, world.rank, world.size) for number in count())


def time_steps(step: Step, batches: Iterator[Batch], steps: int) -> float:
    """Seconds for `steps` steps. They are spread over the run and its tosses, so every timing has the same work."""
    step.world.synchronize()
    started = time.perf_counter()
    for number in range(steps):
        share = (number + 0.5) / steps
        step(next(batches), int(share * step.update.steps), forced_toss=share)
    step.world.synchronize()
    return time.perf_counter() - started


def _loader_rate(plan: CropPlan, feed: Feed, world: World) -> float:
    """The steady rate. Until the heap has stopped growing, a loader's time goes to touching new pages."""
    with closing(endless_batches(plan, feed, world)) as batches:
        for _ in range(_MOST_SETTLING_ROUNDS):
            faults = _page_faults()
            pages = sum(next(batches).inputs.nbytes for _ in range(_FEWEST_BATCHES)) / resource.getpagesize()
            if _page_faults() - faults < _SETTLED_SHARE * pages:
                break
        loaded = 0
        started = time.perf_counter()
        while loaded < _FEWEST_BATCHES or time.perf_counter() - started < _LOADER_SECONDS:
            next(batches)
            loaded += 1
        world.synchronize()
        return loaded * plan.batch_size / (time.perf_counter() - started)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _stage_times(step: Step, batches: Iterator[Batch], steps: int) -> dict[str, float]:
    milliseconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def stopwatch(stage: str) -> Iterator[None]:
        step.world.synchronize()
        started = time.perf_counter()
        yield
        step.world.synchronize()
        milliseconds[stage] += 1000 * (time.perf_counter() - started) / steps

    time_steps(replace(step, timed=stopwatch), batches, steps)
    if "forward" in milliseconds:  # a graph's replay has no such halves
        del milliseconds["network"]
    return dict(milliseconds)


def _write_trace(step: Step, batches: Iterator[Batch], path: Path) -> None:
    with torch.profiler.profile() as profiler:
        time_steps(step, batches, 2)
    if step.world.is_leader:
        with atomic(path) as scratch:
            profiler.export_chrome_trace(str(scratch))


def diagnose(result: Profile, job: Job, world: World) -> tuple[str, str]:
    """The bottleneck, and the setting that would relieve it."""
    assert result.train_rows_per_s and result.replay_rows_per_s
    on_gpu = world.device.type == "cuda"
    # Both must hold: a few timed steps are noisy, and a slow loader that keeps ahead costs nothing.
    loader_is_slow = result.replay_rows_per_s > _NOTABLE_DATA_COST * result.loader_crops_per_s
    if loader_is_slow and result.train_rows_per_s < (1 - _NOTABLE_DATA_COST) * result.replay_rows_per_s:
        if result.loader == "triton" or job.data.manifest.codec == "wav":
            return "loader", "Raise --threads, or move the shards to a faster disk."
        return ("loader", "Use --loader triton." if on_gpu else "Shard with --codec wav, which needs no decoding.")
    times = dict(result.stage_ms)
    times["network"] = sum(times.pop(part, 0) for part in ("network", "forward", "backward"))
    slowest = max(times, key=times.__getitem__)
    if slowest == "network":
        if not on_gpu:
            return slowest, "Use a GPU, a smaller --arch, or a larger frontend.hop."
        if result.network_pass == "plain":
            return slowest, "Add --compile."
        return slowest, "Use a smaller --arch, or more GPUs with torchrun."
    if slowest == "embedder":
        return slowest, "Use more cores, or fewer --epochs."
    if slowest == "teacher":
        return slowest, "Use a smaller --teacher."
    if slowest == "update":
        return slowest, "Raise --batch-size."
    if slowest == "mel":
        return slowest, "Lower frontend.n_fft or raise frontend.hop with --set."
    return slowest, f"Lower the probability p of {slowest} with --set."
