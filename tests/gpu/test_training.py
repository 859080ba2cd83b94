"""What only a CUDA device can show. They use the committed sample, so they need no PyAV or OpenVINO."""

from contextlib import closing

import numpy as np
import pytest
import torch

import fastbird
from fastbird.training.build import build_feed, build_step
from fastbird.training.cuda_graphs import Graphs, Recorder
from fastbird.training.job import Job
from fastbird.training.options import Options
from fastbird.training.world import World
from tests.helpers import ROOT, TINY, feed_of, plan_of
from tests.imitated_graphs import after_steps

pytestmark = pytest.mark.gpu
SAMPLE = ROOT / "benchmarks" / "sample"
CUDA = torch.device("cuda", 0)


def test_full_batches_stay_right_while_the_main_stream_is_busy():
    data = fastbird.ShardSet(SAMPLE)
    plan = [plan_of(data, 160_000, 336).crops(step) for step in range(6)]
    busy, kept = torch.randn(4096, 4096, device=CUDA), []
    for batch in feed_of(data, "triton", CUDA).batches(plan):
        for _ in range(10):
            busy @ busy
        kept.append(batch.inputs.clone())
    for crops, inputs in zip(plan, kept, strict=True):
        assert torch.equal(inputs.cpu(), feed_of(data).load(crops).inputs)


@pytest.mark.parametrize("compiled", [False, True])
def test_steps_neither_wait_for_the_device_nor_recompile(compiled):
    torch.compiler.reset()
    job, world = Job(SAMPLE, Options(overrides=TINY, compile=compiled)), World(CUDA)
    step, feed = build_step(job, world, False, None), build_feed(job, world)
    assert feed.loader == "triton"
    with closing(feed.batches(map(job.plan.crops, range(20)))) as batches:
        step(next(batches), 0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                losses = [step(batch, number) for number, batch in enumerate(batches, 1)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_run_learns_and_its_weights_score_the_same_on_the_cpu(dtype, monkeypatch):
    if dtype == torch.bfloat16 and World(CUDA).half_precision != dtype:
        pytest.skip("this card has no bf16")
    monkeypatch.setattr(World, "half_precision", dtype)
    run = fastbird.train(SAMPLE, overrides=TINY | {"waveform": [], "spectrogram": []}, arch="rexnet150", epochs=20)
    assert run.metrics["loss"][-3:].mean() < 0.7 * run.metrics["loss"][0]
    data = fastbird.ShardSet(SAMPLE)
    windows = feed_of(data).load(plan_of(data, 160_000, 8).crops(0)).inputs.numpy()
    on_gpu = run.scorer("cuda")
    np.testing.assert_allclose(on_gpu.score(windows), run.scorer().score(windows), atol=0.02)


def test_the_default_recipe_runs_in_eight_gigabytes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (7.3e9, 8e9))
    torch.cuda.set_per_process_memory_fraction(min(1, 7.3e9 / torch.cuda.get_device_properties(0).total_memory))
    try:
        run = fastbird.train(SAMPLE, pretrained=False, epochs=100)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.recipe.batch_size == 336 and 8 <= run.manifest.micro_batch < 336


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("recipe", "arch"), [("sumix", "rexnet150"), ("sumix", "efficientnet_b2"), ("quick", "timm/efficientnet_b0")]
)
def test_the_fused_pass_agrees_and_its_graphs_take_the_same_steps(recipe, arch, dtype, monkeypatch):
    if dtype == torch.bfloat16 and World(CUDA).half_precision != dtype:
        pytest.skip("this card has no bf16")
    monkeypatch.setattr(World, "half_precision", dtype)
    found = []
    for captured in (False, True):
        overrides = {"update.perturbation.start": 0.0, "update.lr": 1e-5}
        options = {"arch": arch, "pretrained": False, "batch_size": 32, "fused": True, "cuda_graphs": captured}
        step, state = after_steps(Job(SAMPLE, Options(recipe=recipe, overrides=overrides, **options)), World(CUDA), 16)
        assert step.network_pass == "fused" and bool(len(step.graphs)) == captured and not step.graphs.refused
        found.append((state["losses"], state["steps"], state["scaler"]))
    torch.testing.assert_close(*found, rtol=0.01, atol=0)


def test_a_part_that_raises_while_it_is_captured_leaves_the_device_usable():
    recorder, values = Recorder(CUDA), torch.zeros(4, device=CUDA)
    with pytest.raises(RuntimeError):
        recorder.record(lambda: torch.rand_like(values).view(3))
    graphs = Graphs(recorder)
    with graphs.capturing():
        graphs.run("draw", torch.rand_like, values)
    torch.cuda.manual_seed(1)
    expected = torch.rand_like(values)
    torch.cuda.manual_seed(1)
    assert len(graphs) == 1 and torch.equal(graphs.run("draw", torch.rand_like, values), expected)
