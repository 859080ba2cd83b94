"""CUDA graphs, imitated on the CPU: a replay repeats the recorded operations on the same memory, and runs no Python."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastbird.training.acceleration import Acceleration
from fastbird.training.build import build_feed, build_step
from fastbird.training.world import World
from tests.helpers import CPU


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class ForbiddingWaits(TorchDispatchMode):
    """On a GPU these read a value back, or upload one."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        masks = name in ("index", "index_put_") and any(index.dtype == torch.bool for index in _tensors(args[1]))
        if masks or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"):
            raise RuntimeError(f"{name} waits for the device")
        return operation(*args, **(kwargs or {}))


class Recording(ForbiddingWaits):
    def __init__(self):
        super().__init__()
        self.operations, self.pool = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags or operation.namespace == "profiler"):
            known = set(map(_address, _tensors(given)))
            made = {at: each.detach() for at, each in enumerate(_tensors(result)) if _address(each) not in known}
            self.operations.append((operation, *given, made))
            self.pool += made.values()
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, made in self.operations:
            results = _tensors(operation(*args, **kwargs))
            for at, tensor in made.items():
                tensor.copy_(results[at])
        for tensor in self.pool:  # the next graph would overwrite them
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


class ImitatedRecorder:
    on_own_stream, forbidding_waits = nullcontext, ForbiddingWaits

    def host_generators(self):
        return random.getstate()  # torch's own stands for the device's here

    def record(self, work):
        with Recording() as recording:
            work()
        return recording.replay


def imitate_graphs(monkeypatch):
    """From now on, training on the CPU warms up and captures as it does on a GPU."""
    monkeypatch.setattr(Acceleration, "needs_warm_up", True)
    monkeypatch.setattr(Acceleration, "new_recorder", lambda _: ImitatedRecorder())


def after_steps(job, world, micro_batch=None):
    """The step, and all that four of them leave. Their tosses lead to the longest input, the shortest, and others."""
    step, feed = build_step(job, world, False, micro_batch), build_feed(job, world)
    tosses = [0.0, 0.99, None, 0.0]
    losses = [step(feed.load(job.plan.crops(number)), number, forced_toss) for number, forced_toss in enumerate(tosses)]
    return step, step.update.state_dict() | {"losses": losses}


def captured_beside_uncaptured(new_job, micro_batch=None):
    """The captured step, once it has shown the same results bit for bit."""
    _, expected = after_steps(new_job(), World(CPU), micro_batch)
    with pytest.MonkeyPatch.context() as patch:
        imitate_graphs(patch)
        step, found = after_steps(new_job(), World(CPU), micro_batch)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert len(step.graphs) and not step.graphs.refused
    return step
