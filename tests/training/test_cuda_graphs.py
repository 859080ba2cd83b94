"""Captured steps must equal uncaptured ones bit for bit. The graphs are imitated; gpu/ has the real ones."""

import random
from dataclasses import replace

import pytest
import torch

from fastbird.training.cuda_graphs import Graphs
from fastbird.training.step import Step
from fastbird.training.world import World
from tests.helpers import feed_of, job_of, train
from tests.imitated_graphs import ImitatedRecorder, captured_beside_uncaptured, imitate_graphs


@pytest.mark.parametrize("recipe", ["sumix", "quick"])  # e2e/test_recipes.py captures the others
def test_a_replay_runs_no_python_of_the_recipes(recipe, shards):
    job = job_of(shards, recipe=recipe)
    step = captured_beside_uncaptured(lambda: job)
    step = replace(step, objective=None, stages=[stage._replace(transform=refuse) for stage in step.stages])
    assert step(feed_of(shards).load(job.plan.crops(9)), 9) > 0


def refuse(_):
    raise AssertionError


def test_micro_batches_loss_scaling_and_perturbation(monkeypatch, shards):
    monkeypatch.setattr(World, "half_precision", torch.float16)
    monkeypatch.setattr(World, "autocast", lambda _: torch.autocast("cpu", enabled=False))  # slow, on a CPU
    # The first steps overflow, and so are skipped.
    usual = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, **k: usual(*a, 2.0**127, 2.0, 2.0**-20, 2, **k))
    overrides = {
        "batch_size": 16,
        "epochs": 5,
        "update.perturbation.start": 0.2,
        "loss": [{"kind": "bce", "weight": 99.0}],
    }
    step = captured_beside_uncaptured(lambda: job_of(shards, overrides), micro_batch=8)
    assert {int(count) for count in step.update.state_dict()["steps"].values()} < {2, 3, 4}


def test_a_users_parts_run_uncaptured_and_may_keep_state(shards):
    class Echo:
        """Adds the batch before, except while rehearsing with one and the same."""

        earlier = None

        def __call__(self, batch):
            earlier, self.earlier = self.earlier, batch.targets
            if earlier is None or len(earlier) != len(batch.targets) or torch.equal(earlier, batch.targets):
                return batch
            return batch._replace(targets=(batch.targets + earlier) / 2)

    def reads_back(output, batch):
        return output.logits.square().mean() * float(batch.targets.sum() > 8)

    def new_job():
        unmixed = {"waveform": [], "spectrogram": []}
        return job_of(shards, unmixed, spectrogram=[Echo()], loss=[reads_back])

    assert len(captured_beside_uncaptured(new_job).graphs) == 2  # the mel and the optimiser


def test_a_captured_run_resumes_and_equals_an_uncaptured_one(monkeypatch, shards):
    unbroken = train(shards, out="unbroken")
    imitate_graphs(monkeypatch)
    usual = Step.__call__

    def failing(self, batch, number):
        assert number < 4
        return usual(self, batch, number)

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Step, "__call__", failing)
        train(shards, out="resumed")
    assert torch.load("resumed/checkpoint.pt")["steps_done"] == 3
    assert train(shards, out="resumed").weights_sha256 == unbroken.weights_sha256


def test_what_waits_draws_on_the_host_or_breaks_its_capture_is_refused_and_still_runs():
    class Fragile(ImitatedRecorder):
        def record(self, work):
            if not hasattr(self, "broke"):
                self.broke = True
                raise RuntimeError("operation not permitted\nwhen stream is capturing")
            return super().record(work)

    parts = {"breaks": lambda x: x * 3, "waits": lambda x: x * x.item(), "draws": lambda x: x + random.random() * 0}
    graphs = Graphs(Fragile())
    with graphs.capturing():
        for name, part in (parts | {"sound": torch.neg}).items():
            graphs.run(name, part, torch.ones(1))
    assert graphs.refused == {
        "breaks": "operation not permitted",
        "waits": "it waits for the device",
        "draws": "it draws chance on the host",
    }
    assert [graphs.run(name, part, torch.tensor([5.0])).item() for name, part in parts.items()] == [15, 25, 5]
    assert graphs.run("sound", None, torch.tensor([5.0])) == -5
    assert graphs.run("sound", torch.neg, torch.ones(2)).tolist() == [-1, -1]  # a shape that was never met


def test_a_part_may_swap_its_fields():
    graphs = Graphs(ImitatedRecorder())
    with graphs.capturing():
        graphs.run("swap", lambda pair: pair[::-1], (torch.zeros(1), torch.zeros(1)))
    assert graphs.run("swap", None, (torch.ones(1), torch.zeros(1))) == (0, 1)
