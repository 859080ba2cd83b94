import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastbird
from fastbird import FastbirdError, Model
from fastbird.models.exported import MelPower
from tests.helpers import ROOT, TINY, flip_bit, folder_bytes, python, train


def test_the_model_scores_files_as_the_trained_network_does(corpus, run, model):
    exported, trained = (fastbird.predict(corpus / "soundscapes", scorer).scores for scorer in (model, run.scorer()))
    assert exported.columns == ["file", "start", "end", *run.classes]
    np.testing.assert_allclose(exported[run.classes], trained[run.classes], atol=1e-4)
    assert exported[run.classes].to_numpy().std(axis=0).min() > 1e-4
    assert model.manifest.checks["largest_difference"] <= 1e-3


@pytest.mark.parametrize("arch", ["rexnet150", "efficientnet_b2"])
def test_both_families_export(shards, arch):
    run = fastbird.train(shards, overrides=TINY, arch=arch, epochs=1, device="cpu")
    assert fastbird.export(run).manifest.checks["largest_difference"] <= 1e-3


def test_an_export_that_disagrees_is_not_a_model_and_can_be_redone(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FastbirdError, match="differs from the trained network"):
        patch.setattr(MelPower, "__call__", lambda *args, usual=MelPower.__call__: usual(*args)[:, ::-1] ** 0.1)
        fastbird.export(run)
    with pytest.raises(FastbirdError, match="unfinished model"):
        Model("model")
    assert fastbird.export(run).classes == run.classes


def test_a_model_of_another_run_is_not_overwritten(shards, run, model):
    before = folder_bytes(shutil.copytree(model, "model"))
    fastbird.export(run)
    with pytest.raises(FastbirdError, match="another run"):
        fastbird.export(fastbird.train(shards, overrides=TINY, epochs=1, device="cpu"))
    assert folder_bytes("model") == before


def test_a_moved_run_asks_for_its_data_and_the_tool_takes_it(run, shards):
    shutil.copytree(run, "moved/run")
    with pytest.raises(FastbirdError, match="--data"):
        fastbird.export("moved/run")
    python(ROOT / "tools" / "export", "moved/run", "--out", "out", "--data", shards.path)
    assert Model("out").classes == run.classes


def test_a_damaged_model_is_refused(model):
    shutil.copytree(model, "model")
    flip_bit(next(Path("model").glob("*.bin")), 100)
    with pytest.raises(FastbirdError, match="damaged"):
        Model("model").score(np.zeros((1, 160_000), np.float32))


def test_every_option_that_changes_the_model_is_in_its_identity(run, model):
    changes = {
        "weights": [2.0],
        "blend": "rank",
        "overrides": {"postprocess": [{"kind": "neighbours"}]},
        "int8": True,
        "kaggle": True,
    }
    assert set(inspect.signature(fastbird.export).parameters) == {"runs", "average", "out", "data", *changes}
    for name, value in changes.items():
        with pytest.raises(FastbirdError, match="other options"):
            fastbird.export(run, out=model.path, **{name: value})


@pytest.mark.parametrize("head", ["linear", "attention", "bottleneck", "sound-event", "bands"])
def test_what_trains_on_a_tiny_spectrogram_exports(shards, head):
    run = train(shards, {"network.head.kind": head, "plan.seconds": 0.5, "frontend.n_mels": 40}, epochs=1)
    assert fastbird.export(run, out="model").window_samples == 16_000


def test_a_model_that_was_checked_on_other_data_is_another_export(run, background):
    fastbird.export(run, out="model")
    with pytest.raises(FastbirdError, match="other options"):
        fastbird.export(run, out="model", data=background)


def test_an_average_is_another_export_than_the_ensemble(run):
    fastbird.export([run, run], average=True)
    with pytest.raises(FastbirdError, match="other options"):
        fastbird.export([run, run])
