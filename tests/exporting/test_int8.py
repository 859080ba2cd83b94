import numpy as np
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.exporting import int8
from fastbird.exporting.samples import Sample, sample_of
from fastbird.models.runtime import read_graph


def test_int8_is_quantised_gated_on_other_recordings_and_close(shards, run, model, monkeypatch, caplog):
    monkeypatch.setattr(int8, "_CALIBRATION_WINDOWS", 24)
    monkeypatch.setitem(int8._LIMITS, "cmap_change", 0.1)  # a barely trained model's ranks are fragile
    monkeypatch.setitem(int8._LIMITS, "roc_auc_change", 0.05)
    small = fastbird.export(run, int8=True)
    assert small.manifest.members[0].weights.size < model.manifest.members[0].weights.size
    assert b"FakeQuantize" in small.manifest.members[0].graph.read(small.path)
    assert 0 < small.manifest.checks["mean_change"] < 0.03 and "trained on the recordings" in caplog.text
    assert not small.score(np.zeros((1, 160_000))).any()


def test_the_int8_gate_hears_the_recordings_that_the_model_did_not_and_calibration_the_others(
    shards, run, model, monkeypatch, caplog
):
    heard = []

    def noting(data, scorer, count, recordings):
        heard.append(set(recordings))
        return sample_of(data, scorer, 64, recordings)

    monkeypatch.setattr(int8, "_FEWEST_UNHEARD", 5)
    monkeypatch.setattr(int8, "sample_of", noting)
    monkeypatch.setattr(int8, "quantise_within", lambda graph, *_: graph)
    checks = fastbird.export(run, int8=True).manifest.checks
    held_out = set(np.flatnonzero(shards.index["fold"] == 0))
    assert heard == [held_out, set(range(len(shards))) - held_out]
    assert not checks["gate_was_learnt"] and "trained on the recordings" not in caplog.text


def test_leaving_sensitive_layers_in_float_brings_the_scores_closer(shards, model, monkeypatch):
    monkeypatch.setattr(int8, "_FLOAT_SHARES", (0.5,))
    member = model.manifest.members[0]
    windows = sample_of(shards, model, 16).windows
    powers = np.stack([model.graph_inputs(window, member.spectrogram)[0] for window in windows])
    graph = read_graph(member.graph.read(model.path), member.weights.read(model.path))
    plain, tuned = (int8.quantise_within(graph, powers, powers, aim) for aim in (1, 0))
    changes = [int8.mean_change(int8._scores(graph, powers), int8._scores(each, powers)) for each in (plain, tuned)]
    assert changes[1] < changes[0] and 0 < len(int8._quantisers(tuned)) < len(int8._quantisers(plain))


@pytest.mark.parametrize(
    ("before", "after", "figure"),
    [
        ([0.9, 0.5, 0.05, 0.0], [0.86, 0.46, 0.05, 0.0], "mean change 0.0400"),
        ([0.9, 0.5, 0.49, 0.0], [0.9, 0.49, 0.5, 0.0], "ROC-AUC 1.0000 to 0.7500"),
        ([0.04, 0.03, 0.02, 0.0], [0.04, 0.03, 0.02, 0.0], "mean change nan"),
    ],
)
def test_the_gate_fails_with_its_figures(before, after, figure):
    gate = Sample(None, np.array([[True], [True], [False], [False]]))
    with pytest.raises(FastbirdError, match=figure):
        int8.require_close(gate, np.array(before)[:, None], np.array(after)[:, None])
