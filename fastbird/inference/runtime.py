"""OpenVINO, with its telemetry off and its arithmetic in f32."""

import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it sends telemetry otherwise

import openvino

__all__ = ["compile_graph", "openvino"]


def compile_graph(xml: bytes, weights: bytes, streams: int) -> "openvino.CompiledModel":
    """One single-threaded stream for each core: one window at a time stays in the core's cache."""
    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # newer CPUs default to bf16
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": str(streams),
        "ENABLE_CPU_PINNING": "NO",
        "ENABLE_HYPER_THREADING": "YES",
    }
    return core.compile_model(core.read_model(xml, weights), "CPU", settings)
