"""The machine: its cores and memory, and work that runs ahead on a thread."""

import ctypes
import platform
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_CONTAINER_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@cache
def cores() -> int:
    """Those that this process may run on, within its container's CPU quota."""
    import joblib

    return joblib.cpu_count()


def available_bytes() -> int:
    """Memory that this process may still use, within its container's limit if it has one."""
    import psutil

    limits = [Path(name).read_text().strip() for name in _CONTAINER_MEMORY_LIMITS if Path(name).exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps each one, and a CPU training step then
    spends a third of its time in page faults. This holds for the rest of the process."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def prefetched(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Yield `items`, computed up to `depth` ahead on one thread. Its errors are raised here."""
    source = iter(items)
    end: Any = object()
    worker = ThreadPoolExecutor(1, thread_name_prefix="fastbird-prefetch")
    try:
        pending = deque(worker.submit(next, source, end) for _ in range(depth))
        while (item := pending.popleft().result()) is not end:
            pending.append(worker.submit(next, source, end))
            yield item
    finally:
        worker.shutdown(cancel_futures=True)
