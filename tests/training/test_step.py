from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from fastbird import FastbirdError
from fastbird.training import losses
from fastbird.training.build import build_step, warmed_up
from fastbird.training.job import Job
from fastbird.training.options import Options
from fastbird.training.step import Stage
from fastbird.training.world import World
from tests.helpers import CPU, ROOT, TINY, feed_of, job_of


def set_up(micro_batch=None, **overrides):
    job = Job(ROOT / "benchmarks" / "sample", Options(overrides=TINY | overrides))
    return build_step(job, World(CPU), False, micro_batch), feed_of(job.data).load(job.plan.crops(0))


def test_micro_batches_add_up_to_the_whole_batchs_gradient():
    without_batch_effects = {"network.arch": "test_efficientnet_gn", "network.drop_path": 0, "network.head.dropout": 0}
    found = []
    for micro_batch in (16, 8):
        step, batch = set_up(micro_batch, batch_size=16, **without_batch_effects)
        torch.manual_seed(0)
        loss = step.accumulate(step.prepare(batch, [0] * 5))
        found.append([loss, *(weight.grad for weight in step.update.network.parameters())])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)


def test_the_update_is_adamw_without_decay_on_norms_and_a_warmed_up_average():
    step, _ = set_up(**{"update.weight_decay": 0.5, "update.lr": 0.1})
    network = step.update.network
    before = deepcopy(network)
    for weight in network.parameters():
        weight.grad = torch.ones_like(weight)
    step.update.apply(0, step.graphs)
    for name, decay in (("backbone.model.bn1.weight", 0), ("head.linear.weight", 0.5), ("head.linear.bias", 0.5)):
        old, new = before.get_parameter(name), network.get_parameter(name)
        torch.testing.assert_close(new, old * (1 - 0.1 * decay) - 0.1)
        torch.testing.assert_close(step.update.ema.get_parameter(name), 0.1 * old + 0.9 * new)
    settled = step.update.ema.head.linear.bias.clone()
    step.update.apply(10**6, step.graphs)
    torch.testing.assert_close(step.update.ema.head.linear.bias, 0.999 * settled + 0.001 * network.head.linear.bias)


def test_nothing_recompiles_after_the_warm_up_and_the_warm_up_learns_nothing():
    torch.compiler.reset()
    (step, batch), counter = set_up(), CompileCounter()
    step = replace(step, objective=torch.compile(step.objective, backend=counter, dynamic=False, fullgraph=True))
    before = deepcopy(step.update.network.state_dict())
    step.warm_up(batch)
    assert counter.frame_count == 2
    torch.testing.assert_close(step.update.network.state_dict(), before, atol=0, rtol=0)
    assert not any(moment.any() for moment in step.update.state_dict()["exp_avg"].values())
    for number in range(12):
        step(batch, number)
    assert counter.frame_count == 2


def test_a_step_reads_nothing_back_to_the_host():
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.add(operation.overloadpacket.__name__)
            return operation(*args, **(kwargs or {}))

    step, batch = set_up()
    with Watch():
        step(batch, 0, forced_toss=0)
    assert {"_fused_adamw_", "convolution_backward"} <= seen
    assert not seen & {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_the_mel_and_the_loss_in_fp32_and_scales_only_fp16(dtype, monkeypatch):
    reference, batch = set_up()
    monkeypatch.setattr(World, "half_precision", dtype)
    step, _ = set_up()
    seen = []
    step.update.network.backbone.register_forward_hook(lambda _, inputs, out: seen.append((inputs[0].dtype, out.dtype)))
    loss = step(batch, 0, forced_toss=0.9)
    monkeypatch.undo()
    assert seen == [(torch.float32, dtype)]
    torch.testing.assert_close(loss, reference(batch, 0, forced_toss=0.9), rtol=0.02, atol=0)
    assert bool(step.update.state_dict()["scaler"]) == (dtype == torch.float16)


def test_the_micro_batch_shrinks_until_the_warm_up_fits():
    step, batch = set_up(batch_size=32)

    def small_card(part):
        if len(part.inputs) > 8:
            raise torch.OutOfMemoryError
        return step.objective(part)

    assert warmed_up(replace(step, objective=small_card), batch, [32, 16, 8], lambda: None).micro_batch == 8
    with pytest.raises(FastbirdError, match="--micro-batch"):
        warmed_up(replace(step, objective=small_card), batch, [32, 16], lambda: None)


def test_the_loss_is_the_weighted_sum_of_the_recipes_terms_and_the_users(shards):
    terms = [{"kind": "bce", "weight": 3.0}, {"kind": "cross-entropy", "weight": 0.25}]
    job = job_of(shards, {"loss": terms}, loss=[lambda output, _: output.logits.mean()])
    step = build_step(job, World(CPU), False, None)
    batch = step.prepare(feed_of(shards).load(job.plan.crops(0)), [0] * len(step.stages))
    output = step.update.network.eval()(batch.inputs)
    expected = 3 * losses.bce(output, batch) + 0.25 * losses.cross_entropy(output, batch) + output.logits.mean()
    torch.testing.assert_close(step.objective(batch), expected)


def test_each_transform_runs_as_often_as_its_p_says_and_apart_from_the_others():
    def noting(place, batch):
        ran[-1][place] = True
        return batch

    step, batch = set_up()
    chances, ran = [0.0, 0.2, 0.5, 0.5, 1.0], []
    step = replace(step, stages=[Stage(str(at), p, partial(noting, at)) for at, p in enumerate(chances)])
    step.accumulate, step.update.apply = lambda _: torch.zeros(()), lambda *_: None
    for number in range(1000):
        ran.append(torch.zeros(len(chances), dtype=torch.bool))
        step(batch, number)
    ran = torch.stack(ran).float()
    assert ran.mean(0).tolist() == pytest.approx(chances, abs=0.05) and ran[:, 4].all() and not ran[:, 0].any()
    assert (ran[:, 2] * ran[:, 3]).mean() == pytest.approx(0.25, abs=0.05)
