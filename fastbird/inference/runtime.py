"""OpenVINO, with its telemetry off and its arithmetic in f32."""

import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing it sends telemetry otherwise

import openvino

__all__ = ["compile_graph", "openvino", "read_graph"]


def read_graph(xml: bytes, weights: bytes) -> "openvino.Model":
    return openvino.Core().read_model(xml, weights)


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
