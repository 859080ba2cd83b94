"""Comparing the fused pass with the plain one, on this card and on real spectrograms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastbird.network.fused.networks import FusedPass
from fastbird.training.update import restored
from fastbird.training.world import World

# In half precision no two passes agree closely, so each is measured against the plain pass in fp32. The fused one may
# be this many times as far from it as the plain one, and further by a share of the result's size.
_TIMES_PLAIN_ERROR = 2.0
_SHARE = 0.02
_LOOSE_SHARE = 0.15  # a ReLU that tips over moves one weight's gradient, or a deep network's, by several percent
_GRADIENT_SCALE = 2**-4  # within fp16's range at both ends


class _Results(NamedTuple):
    out: Tensor
    statistics: Tensor
    input_gradient: Tensor
    gradients: Tensor  # of all weights
    by_weight: Sequence[Tensor]


_NAMES = "the output", "the running statistics", "the input's gradient", "the gradients"


def disagreement(backbone: nn.Module, fused: FusedPass, images: Tensor, world: World) -> str | None:
    """Where the passes differ, if anywhere. In training mode that includes gradients and running statistics.

    Rounding errors grow through a deep network and would hide a small fault, so each block is also compared alone.
    """
    x = images
    for number, block in enumerate(fused.blocks, 1):
        alone = replace(fused, blocks=[block], tail=nn.Identity())
        x, difference = _compare(block.plain, alone, block.layers(), x, world, is_one_block=True)
        if difference:
            return f"{difference} of block {number}"
    _, difference = _compare(backbone, fused, list(backbone.modules()), images, world, is_one_block=False)
    return difference and f"{difference} of the network"


def _compare(
    plain: Callable, fused: Callable, layers: Sequence[nn.Module], x: Tensor, world: World, is_one_block: bool
) -> tuple[Tensor, str | None]:
    """The plain pass's output, and the name of the first result that differs."""
    exact = _results(plain, layers, x.float(), world)
    with world.autocast():
        usual = _results(plain, layers, x, world)
        ours = _results(fused, layers, x, world)
    for name, *three in zip(_NAMES, ours, usual, exact, strict=False):
        if not _is_as_close(*three, share=_SHARE if is_one_block else _LOOSE_SHARE):  # type: ignore[arg-type, misc]
            return usual.out, name
    if is_one_block:
        # A bias that feeds a batch norm has a gradient of 0, and both passes give noise for it.
        noise = 1e-4 * _norm(exact.gradients)
        for of_weight in zip(ours.by_weight, usual.by_weight, exact.by_weight, strict=True):
            if not _is_as_close(*of_weight, share=_LOOSE_SHARE, noise=noise):
                return usual.out, "a weight's gradient"
    return usual.out, None


def _results(forward: Callable, layers: Sequence[nn.Module], x: Tensor, world: World) -> _Results:
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.requires_grad]
    buffers = [buffer for layer in layers for buffer in layer.buffers(recurse=False)]
    learns = bool(weights) and layers[0].training
    inputs = [x.detach().requires_grad_()] if learns and x.shape[1] > 1 else []  # a spectrogram needs no gradient
    world.seed(0)  # for drop path
    with restored(buffers), torch.set_grad_enabled(learns):
        out = forward(inputs[0] if inputs else x)
        statistics = _joined(buffers, x)
        gradients: Sequence[Tensor] = []
        if learns:
            world.seed(1)
            upstream = torch.randn(out.shape, device=out.device) * _GRADIENT_SCALE
            with torch.autocast(out.device.type, enabled=False):
                gradients = torch.autograd.grad(out, inputs + weights, upstream.to(out.dtype), materialize_grads=True)
    by_weight = gradients[len(inputs) :]
    return _Results(out.detach(), statistics, _joined(gradients[: len(inputs)], x), _joined(by_weight, x), by_weight)


def _joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    floats = [tensor.flatten().float() for tensor in tensors if tensor.is_floating_point()]
    return torch.cat(floats) if floats else like.new_zeros(1)


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float32).nan_to_num(torch.inf, torch.inf).item()


def _is_as_close(ours: Tensor, usual: Tensor, exact: Tensor, share: float, noise: float = 0.0) -> bool:
    usual_error = _norm(usual - exact)
    if math.isinf(usual_error):  # the plain pass overflowed in fp16, so only being finite can be asked
        return math.isfinite(_norm(ours))
    return _norm(ours - exact) <= _TIMES_PLAIN_ERROR * usual_error + share * _norm(exact) + noise
