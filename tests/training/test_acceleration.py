"""Choosing the pass before training, and each way of falling back."""

import logging

import pytest
import timm
import torch

from fastbird import FastbirdError
from fastbird.devices.toolchain import choose_device
from fastbird.training.acceleration import Acceleration
from fastbird.training.job import Job
from fastbird.training.options import Options
from fastbird.training.trials import Trials
from fastbird.training.world import World
from tests.helpers import CPU, ROOT, network_of, train
from tests.kernel_checks import DEVICE, HALF_PRECISIONS, imitate_half_precision

HERE = World(choose_device(DEVICE))


@pytest.fixture(autouse=True)
def two_block_rexnet(monkeypatch):
    usual = timm.create_model

    def create_model(name, **options):
        model = usual(name, **options)
        if name == "rexnet_150":
            model.features = model.features[:2].append(timm.layers.ConvNormAct(41, 1920))
        return model

    monkeypatch.setattr(timm, "create_model", create_model)


def trial(monkeypatch, seconds=(2.0, 1.0), forced=False):
    """`seconds` stand for the timings of the plain pass and the fused one."""
    timings = iter(seconds)
    monkeypatch.setattr(Trials, "seconds", lambda *_: next(timings))
    torch.manual_seed(0)
    network = network_of().tuned_for(HERE.device)
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    verdict = Trials(HERE, 1.0, forced, lambda: None).fuse_network(network, torch.randn(4, 8, 12, device=DEVICE))
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert bool(network.fused_backbone) == verdict.fused
    return verdict


def test_the_fused_pass_is_used_only_where_it_is_faster(monkeypatch):
    assert trial(monkeypatch) == (True, "it agrees with the plain one and is 2.0x as fast")
    assert trial(monkeypatch, seconds=(1.0, 1.5)) == (False, "the fused one is only 0.7x as fast")


@pytest.mark.parametrize(
    ("function", "place", "where"),
    [
        ("project", 0, "the output of block 1"),
        ("depthwise_backward", 2, "a weight's gradient of block 1"),
        ("expand_backward", 0, "the input's gradient of block 2"),
    ],
)
def test_a_kernel_that_is_off_is_caught_in_half_precision(function, place, where, monkeypatch):
    from fastbird.network.fused import block

    def faulty(*arguments, usual=getattr(block, function)):  # noqa: B008
        results = list(usual(*arguments))
        results[place] = None if results[place] is None else results[place] * (1.1 if function == "project" else 1.5)
        return results

    imitate_half_precision(monkeypatch)
    monkeypatch.setattr(World, "half_precision", HALF_PRECISIONS[0])
    monkeypatch.setattr(block, function, faulty)
    assert trial(monkeypatch) == (False, f"the fused one disagrees with it in {where}")


def test_nan_never_agrees_even_where_the_plain_pass_overflows():
    from fastbird.training.agreement import _is_as_close

    exact, overflowed = torch.ones(2), torch.tensor([1, torch.inf])
    assert [_is_as_close(ours, overflowed, exact, 0.02) for ours in (exact, exact * torch.nan)] == [True, False]


def test_a_kernel_that_does_not_compile_leaves_the_plain_pass_unless_the_fused_one_was_asked_for(monkeypatch):
    def broken(*_):
        raise RuntimeError("PassManager::run failed\nand a page of IR")

    monkeypatch.setattr("fastbird.network.fused.block.depthwise", broken)
    assert trial(monkeypatch) == (False, "the fused one fails here: PassManager::run failed")
    with pytest.raises(FastbirdError, match="Leave out --fused"):
        trial(monkeypatch, forced=True)


def test_a_fused_run_with_a_fused_teacher_follows_a_plain_one_and_stores_the_same_things(shards, caplog):
    small = {"plan.seconds": 0.5, "frontend.n_mels": 8, "epochs": 1, "batch_size": 12, "update.lr": 1e-4}
    teacher = train(shards, small, arch="rexnet150", out="teacher")
    runs, lines = [], []
    for fused in (False, True):
        caplog.clear()
        with caplog.at_level(logging.INFO, "fastbird"):
            options = {"recipe": "sumix-distill", "teacher": teacher, "arch": "rexnet150", "device": DEVICE}
            runs.append(train(shards, small, fused=fused, out=f"fused-{fused}", **options))
        lines.append(caplog.messages[0])
    assert "plain pass (--no-fused)" in lines[0]
    assert all(f"fused {part} (it agrees" in lines[1] for part in ("pass", "mel", "teacher"))
    plain, fused = runs
    tolerance = 0.02 if DEVICE == "cuda" else 1e-3
    assert fused.metrics["loss"].to_list() == pytest.approx(plain.metrics["loss"].to_list(), rel=tolerance)
    torch.testing.assert_close(fused.network().state_dict(), plain.network().state_dict(), atol=tolerance, rtol=0.01)
    scores = [run.out_of_fold[run.classes].to_numpy() for run in runs]
    assert scores[1] == pytest.approx(scores[0], abs=tolerance)


def test_only_long_runs_on_cuda_compile_by_default(monkeypatch):
    monkeypatch.setattr("fastbird.devices.toolchain.triton_problem", lambda _: None)
    card = World(torch.device("cuda", 0))
    long, short = (Job(ROOT / "benchmarks" / "sample", Options(epochs=epochs)) for epochs in (100_000, 200))
    settings = (long, card), (short, card), (long, World(CPU))
    assert [Acceleration(*setting).compiles for setting in settings] == [True, False, False]
