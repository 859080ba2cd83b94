import json
import os
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastbird
from fastbird import FastbirdError, Run
from fastbird.training.step import Step
from tests.helpers import TINY, TINY_FLAGS, folder_bytes, python, train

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
    assert run.learnt == set(shards.index["audio_hash"]) - set(held_out["audio_hash"])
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
        Run("run")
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
    with pytest.raises(FastbirdError, match="epochs 1, not 2"):
        train(shards, out=first.path)
    assert folder_bytes(first.path) == before


def test_no_fold_trains_on_everything_even_with_a_batch_larger_than_the_set(shards):
    run = train(shards, fold=None, batch_size=64, epochs=4)
    assert len(run.learnt) == len(shards)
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


def test_profile_times_every_stage_without_pyav_or_openvino(shards):
    script = (
        "import sys; from fastbird.cli import main; code = main(sys.argv[1:]); "
        "assert not {'av', 'openvino'} & set(sys.modules); sys.exit(code)"
    )
    flags = ["--data", shards.path, *TINY_FLAGS, "--json", "--trace", "trace.json", "--device", "cpu"]
    found = json.loads(python("-c", script, "profile", *flags))
    assert min(found[rate] for rate in ("loader_crops_per_s", "replay_rows_per_s", "train_rows_per_s")) > 0
    assert set(found["stage_ms"]) == {"concatmix", "sumix", "mel", "mixup", "cutmix", "forward", "backward", "update"}
    assert found["bottleneck"] and found["advice"]
    assert "backward" in {event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("loader_rate", "train_rate", "mel_ms", "bottleneck", "setting"),
    [(120, 60, 1, "loader", "--codec wav"), (9000, 80, 1, "network", "--arch"), (9000, 99, 50, "mel", "frontend.hop")],
)
def test_profile_names_the_bottleneck(shards, loader_rate, train_rate, mel_ms, bottleneck, setting):
    from fastbird.training.job import Job, Options
    from fastbird.training.profiling import Profile, diagnose
    from fastbird.training.world import World

    result = Profile("", "cpu", 2, loader_rate, 100, train_rate, stage_ms={"mel": mel_ms, "forward": 9, "backward": 9})
    found, advice = diagnose(result, Job(shards, Options()), World(torch.device("cpu")))
    assert found == bottleneck and setting in advice


RANKS = """
import os, signal, sys
import fastbird
from fastbird.training.step import Step
from fastbird.training.build import build_step
from fastbird.training.world import World
from tests.helpers import TINY, feed_of, job_of

HEADS = "linear", "attention", "bottleneck", "sound-event", "bands"
usual_step = Step.__call__

def train(out):
    options = {"batch_size": 32, "micro_batch": 8, "epochs": 6, "device": "cpu"}
    return fastbird.train(sys.argv[1], overrides=TINY, out=out, **options)

def stop_on_rank_1(self, batch, number, usual=Step.__call__):
    assert len(batch.inputs) == 16
    if number == 1 and self.world.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return usual(self, batch, number)

import torch
torch.distributed.init_process_group("gloo")
train("unbroken")
Step.__call__ = stop_on_rank_1
try:
    train("resumed")
    sys.exit("not interrupted")
except KeyboardInterrupt:
    train("resumed")

# Both ranks must step with the mean of their gradients, also where a head leaves layers of the backbone unused.
world = World(torch.device("cpu"), torch.distributed.get_rank(), 2)
for head in HEADS:
    job = job_of(sys.argv[1], {"network.head.kind": head, "network.arch": "timm/test_convnext", "frontend.hop": 1024})
    step = build_step(job, world, False, None)
    batch = step.prepare(feed_of(job.data).load(job.plan.crops(0, world.rank, 2)), [0] * len(step.stages))
    step.stages, step.update.apply, weights = [], lambda *_: None, list(step.update.network.parameters())
    found = []
    for size in (1, 2):
        step.update.gradients._world = World(world.device, world.rank, size)
        usual_step(step, batch, 0)
        found.append(torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None]))
    first, second = world.gathered(found[0])
    assert not torch.equal(first, second)
    torch.testing.assert_close(found[1], (first + second) / 2)
torch.distributed.destroy_process_group()
"""


def test_two_ranks_share_one_shard_validate_once_resume_and_average_with_each_head(shards):
    assert len(shards.tars) == 1
    Path("ranks.py").write_text(RANKS)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    python(
        *launch,
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "ranks.py",
        shards.path,
        GLOO_SOCKET_IFNAME="lo",
    )
    unbroken, resumed = Run("unbroken"), Run("resumed")
    assert resumed.weights_sha256 == unbroken.weights_sha256
    held_out = shards.index.with_row_index().filter(fold=0)
    assert unbroken.out_of_fold["file"].to_list() == held_out["file"].to_list()

    from fastbird.feed.plan import crops_at
    from tests.helpers import feed_of

    rows = held_out["index"].cast(pl.Int64).to_numpy()
    crops = crops_at(rows, 0 * rows, shards.index["samples"].to_numpy(), 160_000)
    alone = unbroken.scorer().score(feed_of(shards).load(crops).inputs.numpy())
    assert unbroken.out_of_fold[unbroken.classes].to_numpy() == pytest.approx(alone, abs=1e-5)
