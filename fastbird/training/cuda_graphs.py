"""Replaying the parts of a step as CUDA graphs, so that thousands of launches become a few.

Each part has a graph for each shape of its input, and the host chooses which to replay. Graphs pass their results on
in buffers outside their memory pool. Nothing in the pool outlives a replay, so all share it, in any order.
"""

import random
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fastbird.errors import FastbirdError, first_line

T = TypeVar("T")
Replay = Callable[[], None]


class Recorder:
    """Captures work as CUDA graphs. It holds all that needs a real device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # failed ones too: destroying one frees what others use

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Work on the capturing stream. Libraries set themselves up for each stream, and must not during a capture."""
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    @contextmanager
    def forbidding_waits(self) -> Iterator[None]:
        """Inside, an operation that waits for the device raises a RuntimeError."""
        usual = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(usual)

    def host_generators(self) -> object:
        _, numpy_words, numpy_place, *_ = np.random.get_state()
        return torch.get_rng_state().tolist(), random.getstate(), list(numpy_words), numpy_place

    def record(self, work: Callable[[], object]) -> Replay:
        """Capture `work`. Its RuntimeError is passed on, unless it broke the capture and so the device's state."""
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        failure = None
        try:
            # "thread_local" lets NCCL's watchdog go on.
            with self.on_own_stream(), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                try:
                    work()
                except RuntimeError as error:
                    failure = error
        except RuntimeError as error:
            # torch's allocator would never again free a block that two streams have used.
            reason = first_line(failure or error)
            raise FastbirdError(f"The step cannot be captured ({reason}). Add --no-cuda-graphs.") from error
        if failure:
            raise failure
        return graph.replay


class Graphs:
    """Runs functions of tensors, as graphs where they have been captured. With no recorder, none ever is."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self._recorder = recorder
        self._buffers: dict[Hashable, Tensor] = {}
        self._captured: dict[Hashable, tuple[Replay, Any]] = {}  # each with the buffers that hold its result
        self._rehearsed: dict[Hashable, tuple[str, Callable[[], Any], Any]] | None = None
        self.refused: dict[str, str] = {}  # the parts that cannot be captured, and why

    def __len__(self) -> int:
        return len(self._captured)

    def run(self, name: str, function: Callable[..., T], *arguments: Any, variant: Hashable = None) -> T:
        """`function(*arguments)`, whose result may be overwritten by the next call.

        Calls with one `name`, `variant` and shapes must launch the same work. They take at most one argument.
        """
        key = name, variant, shapes_of(arguments)
        if key in self._captured:
            replay, result = self._captured[key]
            self._into_buffers(arguments)
            replay()
            return result
        result = function(*arguments)
        if self._rehearsed is not None and key not in self._rehearsed and name not in self.refused:
            if obstacle := self._obstacle(partial(function, *arguments)):
                self.refused[name] = obstacle
            else:
                buffered = self._into_buffers((result,))[0]
                work = partial(self._through_buffers, function, self._into_buffers(arguments))
                self._rehearsed[key] = name, work, buffered
        return result

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Capture what `run` is given inside. Each function runs more than once, so undo its effects afterwards."""
        if not self._recorder:
            yield
            return
        self._rehearsed = {}
        rehearsed = self._rehearsed
        try:
            with self._recorder.on_own_stream():
                yield
        finally:
            self._rehearsed = None
        # Only now, or the pool and the rehearsals would need their memory at the same time.
        for key, (name, work, result) in rehearsed.items():
            try:
                self._captured[key] = self._recorder.record(work), result
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.refused[name] = first_line(error)

    def _obstacle(self, work: Callable[[], object]) -> str | None:
        """Why `work` cannot be captured, if so. A graph would repeat whatever the host read back or drew."""
        assert self._recorder
        before = self._recorder.host_generators()
        try:
            with self._recorder.forbidding_waits():
                work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return "it waits for the device"
        return None if self._recorder.host_generators() == before else "it draws chance on the host"

    def _through_buffers(self, function: Callable[..., Any], arguments: tuple) -> None:
        self._into_buffers((function(*arguments),))

    def _into_buffers(self, values: tuple) -> tuple:
        """Copy tensors to their buffers. A field has one for each shape, so results are in place for the next."""
        leaves, structure = tree_flatten(values)
        copies = []
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                key = place, leaf.shape, leaf.dtype
                if key not in self._buffers:
                    self._buffers[key] = torch.empty_like(leaf, memory_format=torch.contiguous_format)
                leaves[place] = buffer = self._buffers[key]
                if leaf is not buffer:
                    copies.append((buffer, leaf))
        overwritten = {buffer.untyped_storage().data_ptr() for buffer, _ in copies}
        sources = [leaf.clone() if leaf.untyped_storage().data_ptr() in overwritten else leaf for _, leaf in copies]
        for (buffer, _), source in zip(copies, sources, strict=True):
            buffer.copy_(source)
        return tree_unflatten(leaves, structure)


def shapes_of(values: object) -> Hashable:
    return tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(values))
