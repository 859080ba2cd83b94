"""Choosing each kernel's tiles by timing them on the card, and keeping the choices for later runs."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from fastbird.files.folders import write_bytes
from fastbird.network.fused.launching import is_compiling_only

log = logging.getLogger(__name__)

_TOLERANCE = 0.02  # between two tiles' results, which differ only in their rounding
_TIMED_CALLS = 3
_HEAD_START_CYCLES = 3_000_000

_chosen: dict[str, int] = {}  # for each problem, a place in its list of candidates
_is_tuning = False


def tuned(candidates_for: Callable[..., Sequence[Any]]) -> Callable[[Callable], Callable]:
    """Fill in the `tile` of a function that changes none of its arguments and returns a tuple of tensors.

    `candidates_for` takes the same arguments. Its first candidate serves for a problem that has not been tuned.
    """

    def decorate(function: Callable) -> Callable:
        @wraps(function)
        def with_best_tile(*arguments: Any) -> tuple:
            candidates = candidates_for(*arguments)
            problem = f"{function.__name__}({', '.join(map(_describe, arguments))})"
            if is_compiling_only():
                for tile in candidates[1:]:
                    function(*arguments, tile=tile)
                return function(*arguments, tile=candidates[0])
            if _is_tuning and len(candidates) > 1 and problem not in _chosen:
                _tune(problem, lambda tile: function(*arguments, tile=tile), candidates)
            return function(*arguments, tile=candidates[_chosen.get(problem, 0)])

        with_best_tile.candidates_for = candidates_for  # type: ignore[attr-defined]
        return with_best_tile

    return decorate


@contextmanager
def tuning(card: str) -> Iterator[None]:
    """Inside, each new problem is tuned. Timing waits for the device, so this is for warming up."""
    global _is_tuning
    path = _cache_path(card)
    with suppress(OSError, ValueError):  # a missing or damaged cache only costs time
        _chosen.update(json.loads(path.read_bytes()))
    known = len(_chosen)
    _is_tuning = True
    try:
        yield
    finally:
        _is_tuning = False
    if len(_chosen) > known:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, json.dumps(_chosen, indent=1).encode())


def _cache_path(card: str) -> Path:
    """Another card, Triton or kernel has other best tiles."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    digest = hashlib.sha256(f"{card} {triton.__version__}".encode() + sources).hexdigest()[:16]
    return Path(triton.knobs.cache.dir) / f"fastbird-tiles-{digest}.json"


def _describe(argument: Any) -> str:
    return f"{argument.dtype}{list(argument.shape)}" if isinstance(argument, Tensor) else repr(argument)


def _tune(problem: str, run: Callable[[Any], tuple], candidates: Sequence[Any]) -> None:
    """The first candidate is the one that is compared with plain PyTorch, so the others must give its results."""
    expected = run(candidates[0])
    if not (expected[0].any() and expected[0].isfinite().all()):  # would show no difference between them
        return
    milliseconds = []
    for tile in candidates:
        try:
            agrees = all(map(_is_close, run(tile), expected))
        except triton.TritonError as error:  # such as too little shared memory on this card
            log.debug("%s does not run here: %s", tile, error)
            agrees = False
        milliseconds.append(device_milliseconds(run, tile) if agrees else math.inf)
    _chosen[problem] = milliseconds.index(min(milliseconds))


def _is_close(found: Tensor | None, expected: Tensor | None) -> bool:
    if found is None or expected is None:
        return found is expected
    error, size = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (found - expected, expected))
    return bool(error <= _TOLERANCE * size)


def device_milliseconds(run: Callable[[Any], tuple], tile: Any) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)  # the launches queue up meanwhile, so the host's time is not counted
    start.record()
    for _ in range(_TIMED_CALLS):
        run(tile)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
