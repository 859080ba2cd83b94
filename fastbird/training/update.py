"""The update: AdamW on a schedule, with loss scaling, adversarial weight perturbation (AWP) and an EMA."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from fastbird.network.classifier import Classifier, copy_into
from fastbird.recipe.learning import AdamwSpec
from fastbird.training.cuda_graphs import Graphs
from fastbird.training.gradients import Gradients
from fastbird.training.world import World

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Update:
    def __init__(self, network: Classifier, spec: AdamwSpec, world: World, steps: int) -> None:
        self.network = network
        self.spec = spec
        self.steps = steps
        self.ema = deepcopy(network).eval().requires_grad_(False)
        self.gradients = Gradients(network, world)
        self._lr = torch.tensor(spec.lr, device=world.device)  # a graph would freeze a number
        self._optimizer = torch.optim.AdamW(
            _decay_groups(network), self._lr, weight_decay=spec.weight_decay, fused=True
        )
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=world.half_precision == torch.float16)
        self._live_tensors = _floats(network)
        self._ema_tensors = _floats(self.ema)
        self._unperturbed = Snapshot([*network.parameters(), *network.buffers()]) if spec.perturbation else None

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def perturbs(self, step: int) -> bool:
        return self.spec.perturbation is not None and step >= self.spec.perturbation.start * self.steps

    @contextmanager
    def perturbed(self, graphs: Graphs) -> Iterator[None]:
        """Inside, the weights lie uphill along their gradients. Afterwards only new gradients remain."""
        assert self._unperturbed
        graphs.run("the perturbation", self._ascend, variant=len(self.gradients.reached))
        try:
            yield
        finally:
            graphs.run("the perturbation's end", self._unperturbed.restore)

    @torch.no_grad()
    def _ascend(self) -> None:
        """Move each tensor by one distance along its own gradient."""
        assert self._unperturbed and self.spec.perturbation
        self._unperturbed.take()
        weights = list(self.gradients.reached)
        gradients = list(self.gradients.reached.values())
        norms = torch._foreach_clamp_min(torch._foreach_norm(gradients), 1e-12)
        torch._foreach_add_(weights, torch._foreach_div(gradients, norms), alpha=self.spec.perturbation.size)

    def lr_at(self, step: int) -> float:
        rising = self.spec.warmup * self.steps
        if step < rising:
            return self.spec.lr * min(1, (step + 1) / rising)
        done = min(1, (step - rising) / (self.steps - rising))
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.spec.lr * shares[self.spec.schedule]

    def apply(self, step: int, graphs: Graphs) -> None:
        self._lr.fill_(self.lr_at(step))
        graphs.run("the optimiser", self._step_optimizer, variant=len(self.gradients.reached))
        # Without a warm-up, a short run's average would be mostly its starting weights.
        decay = min(self.spec.ema, (1 + step) / (10 + step))
        torch._foreach_lerp_(self._ema_tensors, self._live_tensors, 1 - decay)

    def _step_optimizer(self) -> None:
        for group in self._optimizer.param_groups:
            # The fused kernel is the same either way, but torch objects unless this says what is happening.
            group["capturable"] = self._lr.is_cuda and torch.cuda.is_current_stream_capturing()
        self._scaler.step(self._optimizer)
        self._scaler.update()

    @contextmanager
    def undone(self) -> Iterator[None]:
        """For a rehearsal before the first step. Its learning is taken back, and the tensors that it made stay."""
        scaling = self._scaler.state_dict()
        try:
            with restored([*self.network.parameters(), *self.network.buffers(), *self._ema_tensors]):
                yield
        finally:
            self._scaler.load_state_dict(scaling)
            for state in self._optimizer.state.values():
                for tensor in state.values():
                    tensor.zero_()

    def is_finite(self) -> bool:
        return bool(torch.stack(torch._foreach_norm(self._ema_tensors)).isfinite().all())

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs, unpadded and on the host, so that it loads on any device."""
        unpadded = self.network.unpadded
        states = self._optimizer.state
        stepped = {name: states[weight] for name, weight in self.network.named_parameters() if weight in states}
        return {
            "network": unpadded(self.network.state_dict()),
            "average": unpadded(self.ema.state_dict()),
            "steps": {name: state["step"].cpu() for name, state in stepped.items()},
            "scaler": self._scaler.state_dict(),
        } | {moment: unpadded({name: state[moment] for name, state in stepped.items()}) for moment in _MOMENTS}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Loads in place, since graphs hold the tensors' addresses."""
        copy_into(self.network.state_dict(), saved["network"])
        copy_into(self.ema.state_dict(), saved["average"])
        for name, step in saved["steps"].items():
            weight = self.network.get_parameter(name)
            state = self._optimizer.state[weight]
            if not state:
                state.update({moment: torch.empty_like(weight) for moment in _MOMENTS}, step=step.to(weight.device))
            copy_into(state, {moment: saved[moment][name] for moment in _MOMENTS} | {"step": step})
        if saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])


class Snapshot:
    """A copy of some tensors, which is taken and put back in a few launches."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._by_type = [
            [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            for dtype in dict.fromkeys(tensor.dtype for tensor in tensors)
        ]
        self._copies = [[torch.empty_like(tensor) for tensor in group] for group in self._by_type]

    def take(self) -> None:
        for copies, group in zip(self._copies, self._by_type, strict=True):
            torch._foreach_copy_(copies, group)

    def restore(self) -> None:
        for copies, group in zip(self._copies, self._by_type, strict=True):
            torch._foreach_copy_(group, copies)


@contextmanager
def restored(tensors: list[Tensor]) -> Iterator[None]:
    """Afterwards the tensors hold exactly what they held before."""
    snapshot = Snapshot(tensors)
    snapshot.take()
    try:
        yield
    finally:
        snapshot.restore()


def _floats(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def _decay_groups(network: nn.Module) -> list[dict[str, Any]]:
    # By name, since torch's and timm's many normalisation layers share no base class.
    norms = [module for module in network.modules() if "Norm" in type(module).__name__]
    exempt = dict.fromkeys(weight for module in norms for weight in module.parameters(recurse=False))
    decayed = [weight for weight in network.parameters() if weight not in exempt]
    return [{"params": decayed}, {"params": list(exempt), "weight_decay": 0.0}]
