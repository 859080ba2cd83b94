"""Quantising one graph with NNCF, leaving in float the layers that move its scores most."""

import logging
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import numpy as np

from fastbird import host
from fastbird.inference.runtime import compile_graph, openvino, signal_stack_kept

import nncf  # isort: skip  # after the runtime, which turns its telemetry off too

log = logging.getLogger(__name__)
nncf.set_log_level(logging.ERROR)

_FLOAT_SHARES = (0.1, 0.25, 0.5)  # of the quantisers, tried in turn
_RANKING_WINDOWS = 12
_CONVOLUTIONS = ("Convolution", "GroupConvolution")


def mean_change(before: np.ndarray, after: np.ndarray) -> float:
    """Over the cells where either scores above 0.1. With no such cell nothing is shown, and it is NaN."""
    cells = np.maximum(before, after) > 0.1
    return float(np.abs(before - after)[cells].mean()) if cells.any() else float("nan")


def quantise_within(
    graph: "openvino.Model", calibration: np.ndarray, tuning: np.ndarray, aim: float
) -> "openvino.Model":
    """With the fewest float layers that keep the mean change within `aim`. Inputs are [N, 1, mels, frames]."""
    wanted, quantised = _scores(graph, tuning), quantise(graph, calibration)
    ranked: list[list[str]] = []
    for share in _FLOAT_SHARES:
        if not (change := mean_change(wanted, _scores(quantised, tuning))) > aim:
            break
        log.info("Scores change by %.3f; leaving the most sensitive %.0f%% in float", change, 100 * share)
        ranked = ranked or _by_sensitivity(quantised, tuning[:_RANKING_WINDOWS])
        quantised = quantise(
            graph, calibration, [name for names in ranked[: round(share * len(ranked))] for name in names]
        )
    return quantised


@signal_stack_kept()
def quantise(graph: "openvino.Model", calibration: np.ndarray, in_float: Collection[str] = ()) -> "openvino.Model":
    """The front end, the first convolution and the head always stay in float."""
    nodes = [node for node in graph.get_ordered_ops() if node.get_type_name() != "Constant"]
    layers = [node for node in nodes if node.get_type_name() in _CONVOLUTIONS]
    layers = layers or [node for node in nodes if node.get_type_name() == "MatMul"]
    before_last, before_first = _ancestors(layers[-1]), _ancestors(layers[0])
    outside = {node.get_friendly_name() for node in nodes} - (before_last - before_first)
    with redirect_stdout(sys.stderr):  # where progress belongs
        return nncf.quantize(
            graph,
            nncf.Dataset(list(calibration)),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration),
            ignored_scope=nncf.Scope(names=sorted({*outside, *in_float}), validate=False),
            # 7-bit weights, because 8-bit sums overflow on CPUs without VNNI.
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
        )


def _ancestors(node: "openvino.Node") -> set[str]:
    found, waiting = set(), [node]
    while waiting:
        if (name := (node := waiting.pop()).get_friendly_name()) not in found:
            found.add(name)
            waiting += [source.get_node() for source in node.input_values()]
    return found


def _by_sensitivity(quantised: "openvino.Model", powers: np.ndarray) -> list[list[str]]:
    """The layers that each quantiser feeds, from the quantiser that alone moves the scores most."""

    def with_only(kept: int | None) -> np.ndarray:
        graph = quantised.clone()
        for number, node in enumerate(_quantisers(graph)):
            if number != kept:
                node.output(0).replace(node.input_value(0))
        return _scores(graph, powers)

    nodes, unmoved = _quantisers(quantised), with_only(None)
    with ThreadPoolExecutor(host.cores()) as threads:
        harm = [np.square(scores - unmoved).sum() for scores in threads.map(with_only, range(len(nodes)))]
    return [
        [target.get_node().get_friendly_name() for target in nodes[at].output(0).get_target_inputs()]
        for at in np.argsort(harm)[::-1]
    ]


def _quantisers(graph: "openvino.Model") -> list["openvino.Node"]:
    return [node for node in graph.get_ordered_ops() if node.get_type_name() == "FakeQuantize"]


def _scores(graph: "openvino.Model", powers: np.ndarray) -> np.ndarray:
    compiled = compile_graph(graph, streams=1)
    return np.concatenate([compiled(power)[0] for power in powers])
