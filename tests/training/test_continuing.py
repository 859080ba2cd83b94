import shutil
from pathlib import Path

import pytest
import torch

import fastbird
from fastbird import FastbirdError
from fastbird.exporting.averaging import Average
from tests.helpers import folder_bytes, tone, train

WINDOW = tone(5)[None]


def test_a_finished_run_trains_on_as_if_it_had_never_stopped_and_keeps_its_result(shards, run):
    short = train(shards, epochs=2, out="run").weights_sha256
    with pytest.raises(FastbirdError, match=r"update\.lr"):
        train(shards, {"update.lr": 0.1}, epochs=6, out="run")
    assert fastbird.Run("run").weights_sha256 == short
    longer = train(shards, epochs=6, out="run")
    assert longer.weights_sha256 == run.weights_sha256 and longer.metrics["epoch"].to_list() == [1, 2, 3, 4, 5, 6]
    kept = fastbird.Run("run/epoch-2")
    assert kept.weights_sha256 == short and kept.data().fingerprint == shards.fingerprint
    with pytest.raises(FastbirdError, match="epochs 6, not 4"):
        train(shards, epochs=4, out="run")


def test_resuming_from_another_folder_leaves_that_untouched(shards, run):
    assert train(shards, epochs=6, out="input/fold0", time_limit=1e-3) is None
    before = folder_bytes("input")
    for number, source in enumerate(("input", "input/fold0", run)):
        resumed = train(shards, epochs=6, resume=source, out=f"resumed-{number}")
        assert resumed.weights_sha256 == run.weights_sha256
    assert resumed.metrics.equals(run.metrics) and folder_bytes("input") == before
    assert train(shards, epochs=1, fold=1, resume="input").manifest.identity.fold == 1
    with pytest.raises(FastbirdError, match="different run"):
        train(shards, epochs=6, seed=1, resume="input")
    with pytest.raises(FastbirdError, match="holds no checkpoint"):
        train(shards, resume="nowhere")


def test_an_unfinished_run_is_scored_and_exported_with_its_last_weights(corpus, shards, caplog):
    one_step = {"batch_size": 20, "out": "unfinished"}
    assert train(shards, epochs=3, time_limit=1e-3, **one_step) is None
    finished = train(shards, epochs=1, **one_step | {"out": "finished"})
    model = fastbird.export("unfinished")
    assert "after step 1 of 3" in caplog.text and model.learnt == finished.learnt
    assert model.manifest.members[0].run_sha256 == finished.weights_sha256
    scores = [fastbird.predict(corpus / "soundscapes", each).scores for each in ("unfinished", finished)]
    assert scores[0].equals(scores[1])


def test_saved_epochs_average_into_one_network(shards):
    last = train(shards, epochs=6, save_every=2, out="run")
    saved = [fastbird.Run(path) for path in sorted(Path("run").glob("epoch-*"))]
    assert [each.manifest.metrics["epoch"] for each in saved] == [2, 4]
    assert saved[0].weights_sha256 == train(shards, epochs=2).weights_sha256
    assert fastbird.runs(saved).table.height == 2

    scorer = last.scorer()
    states = [each.network().state_dict() for each in (*saved, last)]
    scorer.network.load_state_dict({name: sum(state[name] for state in states) / 3 for name in states[0]})
    model = fastbird.export([*saved, last], average=True)
    assert len(model.manifest.members) == 1
    assert model.score(WINDOW) == pytest.approx(scorer.score(WINDOW), abs=1e-4)
    with pytest.raises(FastbirdError, match=r"cannot be averaged: frontend\.n_mels"):
        Average([last, train(shards, {"frontend.n_mels": 16}, epochs=1)])


def test_an_average_that_is_worse_than_its_runs_is_refused(shards, monkeypatch):
    good = train(shards, {"update.lr": 0.01}, epochs=20, out="good")
    shutil.copytree("good", "copy")
    broken = good.network()
    torch.nn.init.zeros_(broken.head.linear.weight)
    monkeypatch.setattr(Average, "network", lambda _: broken)
    with pytest.raises(FastbirdError, match=r"average has a ROC-AUC of 0\.500"):
        fastbird.export(["good", "copy"], average=True)
    assert not Path("model").exists()


def test_a_refusal_to_train_on_leaves_the_run_finished(shards):
    train(shards, epochs=1, out="run")
    with pytest.raises(FastbirdError, match="--micro-batch can be"):
        train(shards, epochs=2, out="run", micro_batch=5)
    with pytest.raises(FastbirdError, match="holds a run already"):
        train(shards, fold="all", out="run")
    assert fastbird.Run("run").is_finished


def test_each_sitting_hands_on_every_fold_and_every_kept_epoch(shards, caplog):
    first = [train(shards, epochs=2, fold=fold, save_every=1, out=f"first/fold{fold}") for fold in (0, 1)]
    assert train(shards, epochs=3, fold="all", resume="first", out="second", time_limit=1e-3) is None
    with caplog.at_level("INFO", "fastbird"):
        train(shards, epochs=3, fold=1, resume="second", out="third/fold1")
    assert "Resuming third/fold1" in caplog.text and Path("third/fold1/epoch-1/manifest.json").exists()
    kept = fastbird.Run("third/fold1/epoch-2")
    assert kept.weights_sha256 == first[1].weights_sha256 and kept.data().fingerprint == shards.fingerprint
