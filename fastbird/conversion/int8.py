"""INT8: quantise each member with NNCF, tuned against its float graph, then gate the whole model."""

import logging
from typing import NamedTuple

import numpy as np

from fastbird import metrics
from fastbird.conversion.graphs import save_graph
from fastbird.conversion.quantising import mean_change, quantise_within
from fastbird.conversion.samples import Sample, sample_of
from fastbird.errors import FastbirdError
from fastbird.inference.model import Model
from fastbird.inference.runtime import read_graph
from fastbird.shards.shardset import ShardSet

log = logging.getLogger(__name__)

_LIMITS = {"roc_auc_change": 0.005, "cmap_change": 0.01, "mean_change": 0.03}
_TUNING_AIM = 0.02  # below the gate's limit, since the gate hears other recordings
_CALIBRATION_WINDOWS, _TUNING_WINDOWS = 128, 48
_WINDOWS_A_GAP = 16
_FEWEST_UNHEARD = 20


class Split(NamedTuple):
    calibration: np.ndarray  # recordings
    gate: np.ndarray
    gate_was_learnt: bool


def to_int8(model: Model, data: ShardSet) -> tuple[Model, dict[str, float]]:
    """Replace the members' files in an unfinished model. Returns the new model and the gate's figures."""
    if data.manifest.labelling == "none":
        raise FastbirdError(f"The INT8 gate needs labels, and {data.path} has none. Give other --data.")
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
        log.info("Quantising member %d of %d", number + 1, len(model.manifest.members))
        powers = np.stack([model.power(window, member.spectrogram) for window in windows])
        graph = read_graph(member.graph.read(model.path), member.weights.read(model.path))
        quantised = quantise_within(graph, powers[_TUNING_WINDOWS:], powers[:_TUNING_WINDOWS], _TUNING_AIM)
        xml, weights = save_graph(quantised, model.path / f"member-{number}")
        members.append(member.model_copy(update={"graph": xml, "weights": weights}))
    result = Model(model.path, model.manifest.model_copy(update={"members": members, "precision": "int8"}))
    figures = require_close(gate, float_scores, result.score(gate.windows))
    return result, figures | {"gate_windows": len(gate.windows), "gate_was_learnt": float(split.gate_was_learnt)}


def split_recordings(data: ShardSet, learnt: frozenset[str]) -> Split:
    """The gate gets the recordings that the model never heard, or else half. Copies of one audio stay together."""
    hashes = data.index["audio_hash"]
    unheard, odd = ~hashes.is_in(list(learnt)).to_numpy(), hashes.rank("dense").to_numpy() % 2 == 1
    in_gate = unheard if _FEWEST_UNHEARD <= unheard.sum() <= len(data) - _FEWEST_UNHEARD else odd
    if in_gate.all():
        raise FastbirdError(f"INT8 needs more recordings than {data.path} has. Give other --data.")
    return Split(np.flatnonzero(~in_gate), np.flatnonzero(in_gate), bool((in_gate & ~unheard).any()))


def require_close(gate: Sample, float_scores: np.ndarray, int8_scores: np.ndarray) -> dict[str, float]:
    before, after = (metrics.summary(gate.truth, scores) for scores in (float_scores, int8_scores))
    figures = {"mean_change": mean_change(float_scores, int8_scores)}
    for name in ("roc_auc", "cmap"):
        was, now = before[name], after[name]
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
