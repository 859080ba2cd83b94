from pathlib import Path

import numpy as np
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.conversion import int8, quantising
from fastbird.conversion.samples import Sample, sample_of
from fastbird.conversion.shares import best_blend, shares_of
from fastbird.inference.postprocess import postprocessed
from fastbird.inference.runtime import read_graph
from fastbird.inference.spectrogram import MelPower
from tests.helpers import RATE, Peak, tone, train, write_audio


def test_an_ensemble_across_front_ends_is_its_members_weighted_mean(corpus, shards, run, monkeypatch):
    Path("classes.csv").write_text("\n".join(["label", *run.classes[::-1]]))
    slow = fastbird.shard(corpus / "train_audio", classes="classes.csv", sample_rate=16_000, workers=1)
    runs = [
        run,
        train(shards, seed=1, arch="test_efficientnet"),
        train(slow, {"frontend.sample_rate": 16_000, "plan.seconds": 7}),
    ]
    model = fastbird.export(runs, weights=[2, 1, 1])
    alone = [fastbird.predict(corpus / "soundscapes", each).scores[run.classes].to_numpy() for each in runs]
    calls, usual = [], MelPower.__call__
    monkeypatch.setattr(MelPower, "__call__", lambda *arguments: calls.append(1) or usual(*arguments))
    together = fastbird.predict(corpus / "soundscapes", model).scores[run.classes]
    np.testing.assert_allclose(together, np.average(alone, 0, [2, 1, 1]), atol=1e-3)
    assert len(calls) == 2 * 6 and model.learnt >= run.learnt
    with pytest.raises(FastbirdError, match="3 positive numbers"):
        fastbird.export(runs, weights=[1, 1], out="other")


def test_fitted_shares_favour_the_better_member_and_folds_of_a_recipe_split_theirs(shards, run):
    # The blend gives 0.9 w + 0.1 (1 - w) to a class that is there 70% of the time, so w is 0.75.
    truth = (np.arange(10) < 7)[:, None]
    np.testing.assert_allclose(
        best_blend(np.array([0.9, 0.1])[:, None, None] * np.ones((10, 1)), truth), [0.75, 0.25], atol=1e-3
    )
    sibling, untrained = train(shards, epochs=6, fold=1), train(shards, {"update.lr": 1e-9})
    shares = shares_of([run, sibling, untrained], "fit")
    assert shares[0] == shares[1] > 0.4 and sum(shares) == pytest.approx(1)
    with pytest.raises(FastbirdError, match="same folds"):
        shares_of([sibling, untrained], "fit")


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
    monkeypatch.setattr(quantising, "_FLOAT_SHARES", (0.5,))
    member = model.manifest.members[0]
    powers = np.stack([model.power(window, member.spectrogram) for window in sample_of(shards, model, 16).windows])
    graph = read_graph(member.graph.read(model.path), member.weights.read(model.path))
    plain, tuned = (quantising.quantise_within(graph, powers, powers, aim) for aim in (1, 0))
    changes = [
        quantising.mean_change(quantising._scores(graph, powers), quantising._scores(each, powers))
        for each in (plain, tuned)
    ]
    assert changes[1] < changes[0] and 0 < len(quantising._quantisers(tuned)) < len(quantising._quantisers(plain))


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


def steps_of(*steps):
    return fastbird.load_recipe(overrides={"postprocess": list(steps)}).postprocess


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"kind": "boost", "classes": ["rare"]}, [1, 0.2, 0.4, 0.2, 0]),
        ({"kind": "spread", "factor": 2}, [0.6, 0.2, 0.4, 0.1, 0]),
        ({"kind": "neighbours"}, [0.35, 0.3, 0.4 / 3, 0.1, 0.05]),
        ({"kind": "file-maximum"}, [0.36, 0.06, 0.12, 0.06, 0]),
    ],
)
def test_post_processing(step, expected):
    scores = np.array([[0.6, 0.1, 0.2, 0.1, 0], [1, 1, 1, 1, 1]], np.float32).T
    found = postprocessed(scores, steps_of(step), ["rare", "common"])
    np.testing.assert_allclose(found.T, [expected, [1] * 5], rtol=1e-6)


@pytest.mark.parametrize("hop", [None, 2.5])
def test_post_processing_never_crosses_into_another_file(hop):
    write_audio("audio/a.wav", np.repeat([0, 0.75], 5 * RATE))
    write_audio("audio/b.wav", np.full(10 * RATE, 0.25))
    scorer = Peak()
    scorer.postprocess = steps_of({"kind": "spread"}, {"kind": "neighbours"}, {"kind": "file-maximum"})
    scores = fastbird.predict("audio", scorer, hop=hop).scores
    assert set(scores.filter(file="b.wav")["peak"]) == {0.25 * 0.25} and scores["peak"][0] > 0


def test_post_processing_can_be_set_on_export_and_shifted_copies_are_averaged(run, model):
    shifted = fastbird.export(run, overrides={"postprocess": [{"kind": "shifted-copies"}]})
    window = (tone(5, 3000) * np.linspace(0, 1, 160_000) ** 9)[None]
    expected = (model.score(window) + model.score(np.roll(window, 1024))) / 2
    np.testing.assert_allclose(shifted.score(window), expected, atol=1e-6)
    with pytest.raises(FastbirdError, match="Only postprocess"):
        fastbird.export(run, overrides={"epochs": 1}, out="other")
