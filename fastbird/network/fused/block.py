"""The inverted residual block that ReXNet and EfficientNet share, forward and backward, on a network's own layers."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbird.network.fused.depthwise import depthwise, depthwise_backward, taps_of
from fastbird.network.fused.expansion import expand_backward, expansion_sums
from fastbird.network.fused.norms import norm_and_add, norm_backward, norm_factors, norm_factors_backward
from fastbird.network.fused.projection import pool_silu, project, project_backward


@dataclass(frozen=True)
class SqueezeExcite:
    reduce: nn.Conv2d
    norm: nn.BatchNorm2d | None
    activation: Callable[[Tensor], Tensor]
    expand: nn.Conv2d

    def __call__(self, pooled: Tensor) -> Tensor:  # [N, C] to gates [N, C]
        hidden = functional.linear(pooled, self.reduce.weight.flatten(1), self.reduce.bias)
        if norm := self.norm:
            statistics = norm.running_mean, norm.running_var
            hidden = functional.batch_norm(
                hidden, *statistics, norm.weight, norm.bias, norm.training, norm.momentum or 0.0, norm.eps
            )
        return functional.linear(self.activation(hidden), self.expand.weight.flatten(1), self.expand.bias).sigmoid()

    def layers(self) -> list[nn.Module]:
        return [layer for layer in (self.reduce, self.norm, self.expand) if layer]


@dataclass(frozen=True, kw_only=True)
class Block:
    plain: nn.Module  # the same block in PyTorch
    expand: nn.Conv2d | None  # followed by its norm and SiLU
    expand_norm: nn.BatchNorm2d | None
    depthwise: nn.Conv2d
    depthwise_norm: nn.BatchNorm2d
    silu: bool  # SiLU and then the gate, or else the gate and then ReLU6
    squeeze_excite: SqueezeExcite | None
    project: nn.Conv2d
    project_norm: nn.BatchNorm2d
    drop_path: nn.Module | None
    shortcut_channels: int

    def __call__(self, x: Tensor, moments: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From one block's output [N, H, W, C] to the next's. In training, each comes with its moments."""
        if self.project_norm.training:
            return _Differentiable.apply(self, x, moments, *self.parameters())
        with torch.no_grad():
            return _forward(self, x, None)[:2]

    def layers(self) -> list[nn.Module]:
        gating = self.squeeze_excite.layers() if self.squeeze_excite else []
        main = self.expand, self.expand_norm, self.depthwise, self.depthwise_norm, self.project, self.project_norm
        return [layer for layer in main if layer] + gating

    def parameters(self) -> list[nn.Parameter]:
        return _trainable(self.layers())


def _trainable(layers: list[nn.Module]) -> list[nn.Parameter]:
    return [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.requires_grad]


class _Differentiable(torch.autograd.Function):
    """One function for the whole block, so that gradients meet inside kernels and not in passes of their own."""

    @staticmethod
    def forward(ctx: Any, block: Block, x: Tensor, moments: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor | None]:
        out, out_moments, ctx.saved = _forward(block, x.detach(), moments)
        ctx.block = block
        ctx.mark_non_differentiable(out_moments)
        ctx.set_materialize_grads(False)
        return out, out_moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        grad_x, grads = _backward(ctx.block, ctx.saved, grad.contiguous(), wants_input=ctx.needs_input_grad[1])
        del ctx.saved  # or it would live as long as the loss
        return None, grad_x, None, *(grads[weight].reshape(weight.shape) for weight in ctx.block.parameters())


def _forward(block: Block, x: Tensor, moments: Tensor | None) -> tuple[Tensor, Tensor | None, SimpleNamespace]:
    training = block.project_norm.training
    saved = SimpleNamespace(x=x, moments=moments, wide=x, wide_factors=None)
    if block.expand and block.expand_norm:
        weight = block.expand.weight.flatten(1).to(x.dtype)
        margin = x.shape[-1] - weight.shape[1]  # the stem's patches are padded
        saved.expand_weight = functional.pad(weight, (0, margin)) if margin else weight
        saved.wide = x @ saved.expand_weight.T
        sums, saved.products = expansion_sums(saved.expand_weight, moments) if moments is not None else (None, None)
        saved.wide_factors = norm_factors(block.expand_norm, sums, saved.wide)

    saved.taps = taps_of(block.depthwise.weight)
    saved.filtered, image_sums = depthwise(saved.wide, saved.wide_factors, saved.taps, block.depthwise.stride[0])
    saved.factors = norm_factors(block.depthwise_norm, image_sums.sum(0) if training else None, saved.filtered)
    _gate(block, saved, image_sums[:, 0], training)

    saved.project_weight = block.project.weight.flatten(1).to(x.dtype)
    saved.narrow, sums = project(saved.filtered, saved.factors, saved.gates, saved.project_weight, block.silu)
    saved.narrow_factors = norm_factors(block.project_norm, sums if training else None, saved.narrow)

    kept = block.shortcut_channels
    saved.survival = saved.factors.new_ones(len(x))
    if kept and block.drop_path:
        saved.survival = block.drop_path(saved.survival)  # draws as the plain pass does
    shortcut = x if kept else None
    out, out_moments = norm_and_add(saved.narrow, saved.narrow_factors, saved.survival, shortcut, kept, training)
    return out, out_moments, saved


def _gate(block: Block, saved: SimpleNamespace, totals: Tensor, training: bool) -> None:
    """Add squeeze-excite's gates [N, C] to `saved`. They are small, so autograd does their backward pass."""
    if not block.squeeze_excite:
        saved.gates = torch.ones_like(totals, memory_format=torch.contiguous_format)
        return
    if block.silu:
        saved.pooled, saved.pooled_slopes = pool_silu(saved.filtered, saved.factors)
    else:  # batch norm is affine, so the pooling follows from the sums
        scale, shift = saved.factors[:2]
        means = totals / (saved.filtered.shape[1] * saved.filtered.shape[2])
        saved.pooled = torch.addcmul(shift, means, scale)
        saved.pooled_slopes = functional.pad(means[:, None], (0, 0, 1, 0), value=1.0)
    with torch.set_grad_enabled(training):
        saved.pooled = saved.pooled.detach().requires_grad_(training)
        saved.gates = block.squeeze_excite(saved.pooled)


def _backward(
    block: Block, saved: SimpleNamespace, grad: Tensor, wants_input: bool
) -> tuple[Tensor | None, dict[Tensor, Tensor]]:
    grads: dict[Tensor, Tensor] = {}

    def note(norm: Any, norm_grads: Tensor) -> None:
        grads[norm.weight], grads[norm.bias] = norm_grads[2:]

    grad_narrow, norm_grads = norm_backward(saved.narrow, saved.narrow_factors, saved.survival, grad)
    note(block.project_norm, norm_grads)
    grad_filtered, image_grads, grads[block.project.weight] = project_backward(
        saved.filtered, saved.factors, saved.gates, saved.project_weight, block.silu, grad_narrow
    )

    grad_factors = image_grads[:, :2]
    grad_gates = image_grads[:, 2]
    if block.squeeze_excite:
        weights = _trainable(block.squeeze_excite.layers())
        grad_pooled, *grad_weights = torch.autograd.grad(saved.gates, [saved.pooled, *weights], grad_gates)
        grads.update(zip(weights, grad_weights, strict=True))
        grad_factors = torch.addcmul(grad_factors, saved.pooled_slopes, grad_pooled[:, None])
    else:
        grad_pooled = torch.zeros_like(saved.gates)
    norm_grads = norm_factors_backward(saved.factors, grad_factors.sum(0), saved.filtered)
    note(block.depthwise_norm, norm_grads)

    inputs = saved.wide, saved.wide_factors, saved.taps, block.depthwise.stride[0]
    grad_wide, grad_factors, grads[block.depthwise.weight] = depthwise_backward(
        *inputs, saved.filtered, saved.factors, grad_filtered, norm_grads, grad_pooled.contiguous(), block.silu
    )
    kept = block.shortcut_channels
    if not block.expand:
        if kept:
            grad_wide[..., :kept].add_(grad[..., :kept])
        return grad_wide, grads

    norm_grads = norm_factors_backward(saved.wide_factors, grad_factors, saved.wide)
    note(block.expand_norm, norm_grads)
    expansion = saved.x, saved.moments, saved.expand_weight, saved.products
    grad_x, grad_weight = expand_backward(*expansion, grad_wide, norm_grads, grad if kept else None, kept, wants_input)
    grads[block.expand.weight] = grad_weight[:, : block.expand.weight[0].numel()]
    return grad_x, grads
