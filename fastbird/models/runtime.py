"""OpenVINO, with its telemetry off and its arithmetic in f32."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fastbird import host
from fastbird.errors import FastbirdError
from fastbird.files.folders import StoredFile

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it sends telemetry otherwise

import openvino
import openvino.frontend
import openvino.opset13
import openvino.passes

__all__ = ["Streams", "compile_graph", "on_all_cores", "openvino", "read_graph", "save_graph", "signal_stack_kept"]

T = TypeVar("T")


@contextmanager
def signal_stack_kept() -> Iterator[None]:
    """For code that compiles graphs. Each CPU plug-in installs a signal stack of its own, and two that are freed
    in the order of their making leave a dangling one, on which the next Ctrl-C crashes."""
    sigaltstack = ctypes.CDLL(None).sigaltstack
    usual = ctypes.create_string_buffer(64)  # room for a stack_t
    sigaltstack(None, usual)
    try:
        yield
    finally:
        sigaltstack(usual, None)


def read_graph(xml: bytes, weights: bytes) -> "openvino.Model":
    return openvino.Core().read_model(xml, weights)


@signal_stack_kept()
def compile_graph(graph: "openvino.Model", streams: int) -> "openvino.CompiledModel":
    """One single-threaded stream for each core: one window at a time stays in the core's cache."""
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # newer CPUs default to bf16
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": str(streams),
        "ENABLE_CPU_PINNING": "NO",
        "ENABLE_HYPER_THREADING": "YES",
    }
    return openvino.Core().compile_model(graph, "CPU", settings)


def save_graph(graph: "openvino.Model", stem: Path) -> tuple[StoredFile, StoredFile]:
    xml = stem.with_suffix(".xml")
    try:
        openvino.save_model(graph, xml, compress_to_fp16=False)
    except RuntimeError as error:
        raise FastbirdError(f"Cannot write {xml}. Check that the disk has room.") from error
    return StoredFile.of(xml), StoredFile.of(stem.with_suffix(".bin"))


class Streams:
    """A compiled graph that any thread can run."""

    def __init__(self, graph: "openvino.Model") -> None:
        self._compiled = compile_graph(graph, host.cores())
        self._local = threading.local()

    def infer(self, given: np.ndarray) -> tuple[np.ndarray, ...]:
        if not hasattr(self._local, "request"):
            self._local.request = self._compiled.create_infer_request()
        return self._local.request.infer(given, share_inputs=True).to_tuple()


def on_all_cores(work: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    return list(_threads(os.getpid()).map(work, items))


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """By process, since threads do not survive a fork."""
    return ThreadPoolExecutor(host.cores(), thread_name_prefix="fastbird-score")
