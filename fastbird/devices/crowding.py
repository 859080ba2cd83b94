"""Keeping CPU training quick when other processes want the same cores.

OpenMP's threads spin for milliseconds as they wait for each other. That is fastest on an idle machine. On a crowded
one they spin on the core that the awaited thread needs. Fewer threads would cure it, but would change the sums' last
bits, and a resumed run must equal an unbroken one. GNU OpenMP hardly spins while it has more threads than there are
cores, so for as long as the crowding lasts, it is given some that sleep.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_SECONDS_BETWEEN_LOOKS = 0.5
_TOLERATED_CORES = 0.3


@contextmanager
def yielding_when_crowded() -> Iterator[None]:
    threads = torch.get_num_threads()
    if threads == 1 or not hasattr(os, "sched_getaffinity"):
        yield
        return
    finished = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, finished), name="fastbird-crowding", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def _watch(threads: int, finished: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    was_crowded = False
    then = time.monotonic()
    used_then = _seconds_used_by_others(cores)
    with ExitStack() as sleepers:
        while not finished.wait(_SECONDS_BETWEEN_LOOKS):
            now = time.monotonic()
            used = _seconds_used_by_others(cores)
            crowded = (used - used_then) / (now - then) > max(len(cores) - threads, 0) + _TOLERATED_CORES
            if crowded and not was_crowded:
                sleepers.enter_context(_sleeping_teams(len(cores) // (threads - 1)))
            elif not crowded:
                sleepers.close()
            then = now
            used_then = used
            was_crowded = crowded


def _seconds_used_by_others(cores: set[int]) -> float:
    import psutil

    times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    return sum(each.user + each.nice + each.system for each in times) - time.process_time()


@contextmanager
def _sleeping_teams(teams: int) -> Iterator[None]:
    released = threading.Event()

    def hold_a_team() -> None:
        torch.zeros(1 << 17).add_(1)  # a thread's first parallel work gives it a team, until it ends
        released.wait()

    holders = [threading.Thread(target=hold_a_team, name="fastbird-sleeper", daemon=True) for _ in range(teams)]
    for holder in holders:
        holder.start()
    try:
        yield
    finally:
        released.set()
        for holder in holders:
            holder.join()
