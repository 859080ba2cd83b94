from pathlib import Path

import polars as pl
import pytest

from fastbird import Run
from tests.helpers import python

RANKS = """
import os, signal, sys
from fastbird.training.step import Step
from fastbird.training.build import build_step
from fastbird.training.world import World
from tests import helpers
from tests.helpers import feed_of, job_of

HEADS = "linear", "attention", "bottleneck", "sound-event", "bands"
usual_step = Step.__call__

def train(out):
    options = {"batch_size": 32, "micro_batch": 8, "epochs": 6, "device": "cpu"}
    return helpers.train(sys.argv[1], out=out, **options)

def stop_on_rank_1(self, batch, number, usual=Step.__call__):
    assert len(batch.inputs) == 16
    if number == 1 and self.world.rank == 1:
        for _ in ("from the scheduler", "passed on by torchrun"):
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
