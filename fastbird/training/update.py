"""The update rule: fused AdamW on a schedule, with loss scaling, weight perturbation and a moving average."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from fastbird.network.classifier import Classifier, copy_into
from fastbird.recipe.learning import AdamwSpec
from fastbird.training.world import World

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Update:
    def __init__(self, network: Classifier, spec: AdamwSpec, world: World, steps: int) -> None:
        self.network, self.spec, self.steps = network, spec, steps
        self.average = deepcopy(network).eval().requires_grad_(False)
        self._optimizer = torch.optim.AdamW(_decay_groups(network), spec.lr, weight_decay=spec.weight_decay, fused=True)
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=world.half_precision == torch.float16)
        self._live, self._averaged = _floats(network), _floats(self.average)

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def gradients(self, accumulate: Callable[[], Tensor], step: int) -> Tensor:
        """Leave the gradients to step with, and return the loss. `accumulate` is a forward and backward pass."""
        loss, perturbation = accumulate(), self.spec.perturbation
        if perturbation and step >= perturbation.start * self.steps:
            weights: list[Tensor] = [weight for weight in self.network.parameters() if weight.grad is not None]
            with restored([*weights, *self.network.buffers()]):
                _ascend(weights, perturbation.size)
                self._optimizer.zero_grad()
                accumulate()
        return loss

    def rate(self, step: int) -> float:
        rising = self.spec.warmup * self.steps
        if step < rising:
            return self.spec.lr * min(1, (step + 1) / rising)
        done = min(1, (step - rising) / (self.steps - rising))
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.spec.lr * shares[self.spec.schedule]

    def apply(self, step: int) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self.rate(step)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        # Without a warm-up, a short run's average would be mostly its starting weights.
        decay = min(self.spec.ema, (1 + step) / (10 + step))
        torch._foreach_lerp_(self._averaged, self._live, 1 - decay)

    def is_finite(self) -> bool:
        return bool(torch.stack(torch._foreach_norm(self._averaged)).isfinite().all())

    def state_dict(self) -> dict[str, Any]:
        """Unpadded and on the host, so that it loads on any device."""
        unpadded, states = self.network.unpadded, self._optimizer.state
        stepped = {name: states[weight] for name, weight in self.network.named_parameters() if weight in states}
        return {
            "network": unpadded(self.network.state_dict()),
            "average": unpadded(self.average.state_dict()),
            "steps": {name: state["step"].cpu() for name, state in stepped.items()},
            "scaler": self._scaler.state_dict(),
        } | {moment: unpadded({name: state[moment] for name, state in stepped.items()}) for moment in _MOMENTS}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        copy_into(self.network.state_dict(), saved["network"])
        copy_into(self.average.state_dict(), saved["average"])
        for name, step in saved["steps"].items():
            weight = self.network.get_parameter(name)
            moments = {moment: torch.empty_like(weight) for moment in _MOMENTS}
            copy_into(moments, {moment: saved[moment][name] for moment in _MOMENTS})
            self._optimizer.state[weight] = moments | {"step": step.to(weight.device)}
        if saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])


@contextmanager
def restored(tensors: list[Tensor]) -> Iterator[None]:
    """Afterwards the tensors hold exactly what they held before."""
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, before in zip(tensors, saved, strict=True):
                tensor.copy_(before)


@torch.no_grad()
def _ascend(weights: list[Tensor], distance: float) -> None:
    """Move each tensor by `distance` along its own gradient."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norms = torch._foreach_clamp_min(torch._foreach_norm(gradients), 1e-12)
    torch._foreach_add_(weights, torch._foreach_div(gradients, norms), alpha=distance)


def _floats(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def _decay_groups(network: nn.Module) -> list[dict[str, Any]]:
    # By name, since torch's and timm's many normalisation layers share no base class.
    norms = [module for module in network.modules() if "Norm" in type(module).__name__]
    exempt = dict.fromkeys(weight for module in norms for weight in module.parameters(recurse=False))
    decayed = [weight for weight in network.parameters() if weight not in exempt]
    return [{"params": decayed}, {"params": list(exempt), "weight_decay": 0.0}]
