"""INT8: quantise each member with NNCF, tuned against its float graph, then gate the whole model."""

import logging
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from typing import NamedTuple

import numpy as np

from fastbird import host, metrics
from fastbird.errors import FastbirdError
from fastbird.exporting.samples import Sample, sample_of
from fastbird.models.exported import Model
from fastbird.models.runtime import compile_graph, openvino, read_graph, save_graph, signal_stack_kept
from fastbird.shards.provenance import were_learnt
from fastbird.shards.shardset import ShardSet

import nncf  # isort: skip  # after the runtime, which turns its telemetry off too

log = logging.getLogger(__name__)

_LIMITS = {"roc_auc_change": 0.005, "cmap_change": 0.01, "mean_change": 0.03}
_TUNING_AIM = 0.02  # below the gate's limit, since the gate hears other recordings
_CALIBRATION_WINDOWS = 128
_TUNING_WINDOWS = 48
_WINDOWS_A_GAP = 16
_FEWEST_UNHEARD = 20

nncf.set_log_level(logging.ERROR)

_FLOAT_SHARES = (0.1, 0.25, 0.5)  # of the quantisers, tried in turn
_RANKING_WINDOWS = 12
_CONVOLUTIONS = ("Convolution", "GroupConvolution")


class Split(NamedTuple):
    calibration: np.ndarray  # recordings
    gate: np.ndarray
    gate_was_learnt: bool


def to_int8(model: Model, data: ShardSet) -> tuple[Model, dict[str, float]]:
    """Replace the members' files in an unfinished model. Returns the new model and the gate's figures."""
    if data.manifest.labelling == "none":
        raise FastbirdError(f"The INT8 gate needs labels, and {data.path} has none. Give other --data.")
    if all(member.spectrogram.embedder for member in model.manifest.members):
        raise FastbirdError("A probe is not quantised: that moves its embedder's output too far. Leave out --int8.")
    split = split_recordings(data, model.learnt)
    if split.gate_was_learnt:
        log.warning("The model trained on the recordings that gate INT8. For a stricter gate, give held-out --data.")
    gate = sample_of(data, model, int(np.clip(24 * len(model.classes), 512, 4096)), split.gate)
    float_scores = model.score(gate.windows)
    windows = sample_of(data, model, _CALIBRATION_WINDOWS + _TUNING_WINDOWS, split.calibration).windows
    # Edited recordings hold digital silence, which drives a network far outside its usual ranges.
    for number, window in enumerate(windows[::_WINDOWS_A_GAP]):
        window[: len(window) * (1 + number % 4) // 8] = 0

    members = []
    for number, member in enumerate(model.manifest.members):
        if member.spectrogram.embedder:
            log.warning("Member %d stays in f32, since lower precision moves an embedder's output too far", number + 1)
            members.append(member)
            continue
        log.info("Quantising member %d of %d", number + 1, len(model.manifest.members))
        powers = np.stack([model.graph_inputs(window, member.spectrogram)[0] for window in windows])
        graph = read_graph(member.graph.read(model.path), member.weights.read(model.path))
        quantised = quantise_within(graph, powers[_TUNING_WINDOWS:], powers[:_TUNING_WINDOWS], _TUNING_AIM)
        xml, weights = save_graph(quantised, model.path / f"member-{number}")
        members.append(member.model_copy(update={"graph": xml, "weights": weights}))
    result = Model(model.path, model.manifest.model_copy(update={"members": members, "precision": "int8"}))
    figures = require_close(gate, float_scores, result.score(gate.windows))
    return result, figures | {"gate_windows": len(gate.windows), "gate_was_learnt": float(split.gate_was_learnt)}


def split_recordings(data: ShardSet, learnt: frozenset[str]) -> Split:
    """Split between calibration and the gate, which gets what the model never heard, or else half."""
    hashes = data.index["audio_hash"]
    unheard = ~were_learnt(data.index, learnt)
    odd = hashes.rank("dense").to_numpy() % 2 == 1
    in_gate = unheard if _FEWEST_UNHEARD <= unheard.sum() <= len(data) - _FEWEST_UNHEARD else odd
    if in_gate.all():
        raise FastbirdError(f"INT8 needs more recordings than {data.path} has. Give other --data.")
    return Split(np.flatnonzero(~in_gate), np.flatnonzero(in_gate), bool((in_gate & ~unheard).any()))


def require_close(gate: Sample, float_scores: np.ndarray, int8_scores: np.ndarray) -> dict[str, float]:
    before, after = (metrics.summary(gate.truth, scores, gate.known) for scores in (float_scores, int8_scores))
    figures = {"mean_change": mean_change(float_scores, int8_scores)}
    for name in ("roc_auc", "cmap"):
        was = before[name]
        now = after[name]
        if was is None or now is None:
            raise FastbirdError(
                "The INT8 gate needs recordings with and without the model's classes. Give other --data."
            )
        figures |= {f"{name}_f32": was, f"{name}_int8": now, f"{name}_change": abs(was - now)}
    if not all(figures[name] < limit for name, limit in _LIMITS.items()):
        raise FastbirdError(
            "INT8 fails its gate: ROC-AUC {roc_auc_f32:.4f} to {roc_auc_int8:.4f} (may move 0.005), "
            "cmAP {cmap_f32:.4f} to {cmap_int8:.4f} (may move 0.01), mean change {mean_change:.4f} "
            "(must be under 0.03). Export without --int8.".format(**figures)
        )
    return figures


def mean_change(before: np.ndarray, after: np.ndarray) -> float:
    """The mean difference over the cells where either scores above 0.1, or NaN if there are none."""
    cells = np.maximum(before, after) > 0.1
    return float(np.abs(before - after)[cells].mean()) if cells.any() else float("nan")


def quantise_within(
    graph: "openvino.Model", calibration: np.ndarray, tuning: np.ndarray, aim: float
) -> "openvino.Model":
    """Quantise with the fewest float layers that keep the mean change within `aim`. Inputs are [N, 1, mels, T]."""
    wanted = _scores(graph, tuning)
    quantised = quantise(graph, calibration)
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
    """Quantise all but the layers `in_float`, the front end, the first convolution and the head."""
    nodes = [node for node in graph.get_ordered_ops() if node.get_type_name() != "Constant"]
    layers = [node for node in nodes if node.get_type_name() in _CONVOLUTIONS]
    layers = layers or [node for node in nodes if node.get_type_name() == "MatMul"]
    before_last = _ancestors(layers[-1])
    before_first = _ancestors(layers[0])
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
    found = set()
    waiting = [node]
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

    nodes = _quantisers(quantised)
    unmoved = with_only(None)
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
