"""Choosing the pass before training, and each way of falling back."""

import logging
import sys
import sysconfig
import threading
import time
from contextlib import nullcontext

import pytest
import timm
import torch

import fastbird
from fastbird import FastbirdError, crowding, host, toolchain
from fastbird.feed.loader import choose_loader
from fastbird.training import build
from fastbird.training.acceleration import Acceleration
from fastbird.training.trials import Trials
from fastbird.training.world import World, choose_device
from tests.helpers import CPU, feed_of, job_of, network_of, train
from tests.kernel_checks import DEVICE, imitate_half_precision

CUDA = torch.device("cuda", 0)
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
    verdict = Trials(HERE, forced, lambda: None).fuse_network(network, torch.randn(4, 8, 12, device=DEVICE))
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert bool(network.fused_backbone) == verdict.fused
    return verdict


def test_the_fused_pass_is_used_only_where_it_is_faster(monkeypatch):
    assert trial(monkeypatch) == (True, "it agrees with the plain one and is 2.0x as fast")
    assert trial(monkeypatch, seconds=(1.0, 1.5)) == (False, "it is 1.5x as fast as the fused one")


@pytest.mark.parametrize(
    ("function", "place", "where"),
    [
        ("project", 0, "the output of block 1"),
        ("depthwise_backward", 2, "a weight's gradient of block 1"),
        ("expand_backward", 0, "the input's gradient of block 2"),
    ],
)
def test_a_kernel_that_is_off_is_caught_in_bf16(function, place, where, monkeypatch):
    from fastbird.network.fused import block

    def faulty(*arguments, usual=getattr(block, function)):  # noqa: B008
        results = list(usual(*arguments))
        results[place] = None if results[place] is None else results[place] * (1.1 if function == "project" else 1.5)
        return results

    imitate_half_precision(monkeypatch)
    monkeypatch.setattr(World, "half_precision", torch.bfloat16)
    monkeypatch.setattr(block, function, faulty)
    assert trial(monkeypatch) == (False, f"the fused one disagrees with it in {where}")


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


def test_tuning_takes_the_fastest_tile_that_agrees_and_remembers_it_for_that_card(monkeypatch, tmp_path):
    import triton

    from fastbird.network.fused import tuning

    @tuning.tuned(lambda _: ["usual", "too large", "wrong", "best"])
    def double(values, tile):
        used.append(tile)
        if tile == "too large":
            raise triton.OutOfResources(2, 1, "shared memory")
        return (values * (3 if tile == "wrong" else 2),)

    def tiles_used(context, size=2):
        used.clear()
        with context:
            assert double(torch.ones(size))[0].tolist() == [2] * size
        tuning._chosen.clear()  # as in a new process
        return list(used)

    used = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "device_milliseconds", lambda _, tile: {"usual": 3, "best": 2}.get(tile, 1))
    assert tiles_used(nullcontext()) == ["usual"]
    assert tiles_used(tuning.tuning("H100"))[-2:] == ["best", "best"]
    assert tiles_used(tuning.tuning("H100")) == ["best"]
    assert "wrong" in tiles_used(tuning.tuning("T4")) and "wrong" in tiles_used(tuning.tuning("H100"), size=3)
    for cache in tmp_path.glob("fastbird-tiles-*"):
        cache.write_text("{")
    assert tiles_used(tuning.tuning("H100"))[-1] == "best"


def without_compiler(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")


def without_headers(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: "nowhere")


def with_a_failing_kernel(monkeypatch):
    monkeypatch.setattr(toolchain.shutil, "which", bool)
    monkeypatch.setattr(toolchain.Path, "exists", lambda _: True)
    monkeypatch.setattr(toolchain, "_run_a_kernel", lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("breakage", "remedy"),
    [(without_compiler, "apt install gcc"), (without_headers, "-dev"), (with_a_failing_kernel, "division by zero")],
)
def test_where_triton_cannot_run_one_line_names_the_remedy(breakage, remedy, shards, monkeypatch, caplog):
    job, network = job_of(shards, arch="rexnet150", epochs=100_000), network_of()
    with monkeypatch.context() as patch:
        breakage(patch)
        problem = toolchain.triton_problem.__wrapped__(CUDA)
    monkeypatch.setattr(toolchain, "triton_problem", lambda _: problem)
    monkeypatch.setattr(build, "Feed", lambda pool, targets, device, loader, threads: loader)
    assert build.build_feed(job, World(CUDA)) == "cpu"
    (line,) = caplog.messages
    assert "the CPU decoder and the plain pass" in line and remedy in line

    acceleration = Acceleration(job, World(CUDA))
    acceleration.choose(None, network, None, None)
    assert acceleration.network_pass == "plain"  # torch.compile needs Triton too
    with pytest.raises(FastbirdError, match=remedy):
        choose_loader("triton", CUDA, "flac")
    for option in ("fused", "compile"):
        with pytest.raises(FastbirdError, match=f"{remedy}.*leave out --{option}"):
            Acceleration(job_of(shards, **{option: True}), World(CUDA))


def test_the_trial_kernel_passes_where_triton_works():
    toolchain._run_a_kernel(HERE.device)
    assert toolchain.triton_problem(HERE.device) is None


def test_a_card_that_torch_has_no_kernels_for_is_named(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    card = {
        "device_count": 1,
        "get_device_name": "Tesla P100",
        "get_device_capability": (6, 0),
        "get_arch_list": ["sm_75"],
    }
    for name, value in card.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(FastbirdError, match=r"Tesla P100 \(sm_60\), only for sm_75. Install a build"):
        choose_device("cuda")


def test_a_torchaudio_for_another_cuda_is_named(monkeypatch, tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('libcudart.so.13: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torchaudio", "torchaudio.transforms", "fastbird.network.frontend"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(FastbirdError, match=r"libcudart.so.13.*same CUDA"):
        _ = fastbird.Frontend


def test_a_dali_for_another_cuda_is_named(shards, monkeypatch):
    def old_driver(*_, **__):
        raise RuntimeError("CUDA driver version is insufficient")

    monkeypatch.setattr(pytest.importorskip("fastbird.feed.dali_decoder"), "Pipeline", old_driver)
    with pytest.raises(FastbirdError, match=r"driver version is insufficient.*nvidia-dali-cuda120"):
        feed_of(shards, "dali")


def test_threads_stay_within_a_containers_quota(monkeypatch):
    given = []
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    monkeypatch.setattr(host, "cores", host.cores.__wrapped__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", given.append)
    assert choose_device("cpu") == CPU and given == [3]


def test_sleeping_threads_come_and_go_with_the_crowding(monkeypatch):
    def wait_until_sleepers(wanted):
        deadline = time.monotonic() + 60
        while any(thread.name == "fastbird-sleeper" for thread in threading.enumerate()) != wanted:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    load = [1000]  # cores
    monkeypatch.setattr(crowding, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(crowding, "_seconds_used_by_others", lambda _: load[0] * time.monotonic())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with crowding.yielding_when_crowded():
        for cores in (1000, 0, 1000):
            load[0] = cores
            wait_until_sleepers(cores > 0)
    wait_until_sleepers(False)
