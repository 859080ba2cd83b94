import sys
import sysconfig

import pytest
import torch

import fastbird
from fastbird import FastbirdError, host
from fastbird.devices import toolchain
from fastbird.devices.toolchain import choose_device
from fastbird.feed.loader import choose_loader
from fastbird.training import build
from fastbird.training.acceleration import Acceleration
from fastbird.training.world import World
from tests.helpers import CPU, feed_of, job_of, network_of
from tests.kernel_checks import DEVICE

CUDA = torch.device("cuda", 0)


HERE = World(choose_device(DEVICE))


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
    acceleration.choose(None, network, [], None)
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
