"""OpenVINO, with its telemetry off and its arithmetic in f32."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it sends telemetry otherwise

import openvino

__all__ = ["compile_graph", "openvino", "read_graph", "signal_stack_kept"]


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
