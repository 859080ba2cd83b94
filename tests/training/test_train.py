import os
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastbird
from fastbird import FastbirdError
from fastbird.training.step import Step
from tests.helpers import TINY, folder_bytes, train


def test_the_best_epoch_is_the_one_that_is_saved(shards, monkeypatch):
    scores = iter([0.2, 0.9, 0.5])
    short = train(shards, epochs=2, out="short")
    monkeypatch.setattr("fastbird.training.validation.Validation.metrics", lambda _: {"lrap": next(scores)})
    best = train(shards, {"validation.keep": "lrap"}, epochs=3)
    assert best.manifest.metrics["epoch"] == 2 and best.weights_sha256 == short.weights_sha256


def test_frozen_layers_do_not_learn(shards, run):
    before, after = run.network(), train(shards, {"network.frozen": 0.5, "update.ema": 0}, init=run).network()
    same = [torch.equal(*pair) for pair in zip(before.parameters(), after.parameters(), strict=True)]
    assert same == sorted(same, reverse=True) and 0.35 < np.mean(same) < 0.55


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"network.arch": "timm/test_convnext", "frontend.n_mels": 8}, "cannot take a spectrogram"),
        ({"network.arch": "timm/test_vit", "network.head.kind": "sound-event"}, "gives tokens"),
    ],
)
def test_a_network_that_does_not_suit_the_recipe_is_refused(shards, overrides, cause):
    with pytest.raises(fastbird.FastbirdError, match=cause):
        fastbird.train(shards, overrides=TINY | overrides, device="cpu")


TIMES = ["rows_per_s", "data_wait"]


def at_step(monkeypatch, wanted, action):
    usual = Step.__call__

    def step(self, batch, number):
        loss = usual(self, batch, number)
        return action(loss) if number == wanted else loss

    monkeypatch.setattr(Step, "__call__", step)


def crash(_):
    raise RuntimeError("power cut")


def test_the_run_folder_describes_the_run(run, shards):
    held_out = shards.index.filter(fold=0)
    assert run.classes == shards.classes
    assert fastbird.load_recipe(run.path / "recipe.toml") == run.recipe
    assert run.manifest.versions["torch"] == torch.__version__
    assert run.metrics["epoch"].to_list() == [1, 2, 3, 4, 5, 6]
    assert run.out_of_fold["file"].to_list() == held_out["file"].to_list()
    assert run.learnt & set(shards.index["audio_hash"]) == set(shards.index["audio_hash"]) - set(held_out["audio_hash"])
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(run.metrics["loss"].to_list())
    for truth in (held_out.select("file", label="primary"), run.path / "oof-labels.csv"):
        assert fastbird.evaluate(run.out_of_fold, truth).metrics["roc_auc"] == run.metrics["roc_auc"][-1]
    assert len(ElementTree.parse(run.path / "curves.svg").findall(".//{*}polyline")) == 3
    assert len(Image.open(run.path / "batch.png").getcolors(10**6)) > 500


@pytest.mark.parametrize("stop", ["sigterm", "crash"])
def test_a_resumed_run_equals_an_unbroken_one(run, shards, stop, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, RuntimeError)):
        at_step(patch, 8, crash if stop == "crash" else lambda loss: os.kill(os.getpid(), signal.SIGTERM) or loss)
        train(shards, epochs=6, out="run")
    steps_done = torch.load("run/checkpoint.pt")["steps_done"]
    assert steps_done == 9 if stop == "sigterm" else 0 < steps_done <= 8
    with pytest.raises(FastbirdError, match="unfinished run"):
        train(shards, init="run")
    with pytest.raises(FastbirdError, match=r"update\.lr 0\.001, not 0\.1"):
        train(shards, epochs=6, out="run", overrides=TINY | {"update.lr": 0.1})
    at_step(monkeypatch, steps_done - 1, crash)  # finished steps are not taken again
    resumed = train(shards, epochs=6, out="run")
    assert resumed.weights_sha256 == run.weights_sha256
    assert resumed.metrics.drop(TIMES).equals(run.metrics.drop(TIMES))


def test_padded_rexnet_resumes_exactly_with_its_stored_micro_batch(shards, monkeypatch):
    options = {"arch": "rexnet150", "batch_size": 16, "epochs": 1}
    unbroken = train(shards, out="unbroken", micro_batch=8, **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 0, lambda loss: os.kill(os.getpid(), signal.SIGINT) or loss)
        train(shards, out="run", micro_batch=8, **options)
    assert train(shards, out="run", **options).weights_sha256 == unbroken.weights_sha256
    assert unbroken.network().backbone.model.features[1].conv_pwl.conv.weight.shape[0] == 41


def test_the_same_command_leaves_a_finished_run_alone_and_another_gets_its_own(shards):
    first = train(shards, epochs=1)
    before = folder_bytes(first.path)
    assert train(shards, epochs=1).path == first.path
    other = train(shards, epochs=1, seed=1)
    assert other.path != first.path and other.weights_sha256 != first.weights_sha256
    with pytest.raises(FastbirdError, match="seed 0, not 1"):
        train(shards, seed=1, out=first.path)
    assert folder_bytes(first.path) == before


def test_no_fold_trains_on_everything_even_with_a_batch_larger_than_the_set(shards):
    run = train(shards, fold=None, batch_size=64, epochs=4)
    assert run.learnt >= set(shards.index["audio_hash"])
    assert run.metrics["epoch", "step"].rows() == [(2, 1), (4, 2)]
    assert run.out_of_fold.is_empty()


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(shards, monkeypatch):
    at_step(monkeypatch, 4, lambda loss: loss * torch.nan)
    with pytest.raises(FastbirdError, match="diverged by step 5"):
        train(shards, out="run")
    assert torch.load("run/checkpoint.pt")["steps_done"] == 3


def test_training_keeps_out_of_other_folders_and_leaves_nothing_when_it_cannot_start(shards):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("notes")
    with pytest.raises(FastbirdError, match="already holds other files"):
        train(shards, out="mine")
    assert folder_bytes("mine") == {"notes.txt": b"notes"}
    with pytest.raises(FastbirdError, match="--micro-batch can be"):
        train(shards, out="new", micro_batch=5)
    assert not Path("new").exists()


def test_the_default_data_is_train_audio_or_the_only_set(shards):
    with pytest.raises(FastbirdError, match="no shard set"):
        fastbird.ShardSet.find(None)
    shutil.copytree(shards, "shards/a")
    assert fastbird.ShardSet.find(None).path == Path("shards/a")
    shutil.copytree(shards, "shards/b")
    with pytest.raises(FastbirdError, match="several"):
        fastbird.ShardSet.find(None)
    shutil.copytree(shards, "shards/train_audio")
    assert fastbird.ShardSet.find(None).path == Path("shards/train_audio")
