"""The fused pass over a whole backbone, and finding its blocks in timm's and torchvision's networks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from timm.models import EfficientNet, RexNet
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual
from torch import Tensor, nn
from torch.nn import functional

from fastbird.network.backbones import Backbone, TorchvisionEfficientNetB2
from fastbird.network.fused.block import Block, SqueezeExcite
from fastbird.network.fused.launching import VECTOR
from fastbird.network.fused.norms import moments_of

_PATCH_VALUES = 16  # 3x3, padded for the tensor cores


@dataclass(frozen=True)
class FusedPass:
    """Stands in for a backbone's `forward`, on its own weights. Evaluation mode has no gradients."""

    blocks: Sequence[Block]  # the first has the stem as its expansion
    tail: Callable[[Tensor], Tensor]  # the last convolution, which is small

    def __call__(self, x: Tensor) -> Tensor:
        """From spectrograms [N, 1, H, W], or from the features [N, C, H, W] that a later block takes."""
        training = self.blocks[0].project_norm.training
        if training:
            layers = [layer for block in self.blocks for layer in block.layers()]
            counters: list[Any] = [norm.num_batches_tracked for norm in layers if isinstance(norm, nn.BatchNorm2d)]
            torch._foreach_add_(counters, 1)
        device = x.device.type
        if torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
        with torch.autocast(device, enabled=False):
            x = _patches(x) if x.shape[1] == 1 else x.permute(0, 2, 3, 1).contiguous()
            moments = moments_of(x.detach()) if training else None
            for block in self.blocks:
                x, moments = block(x, moments)
        return self.tail(x.permute(0, 3, 1, 2))


def _patches(images: Tensor) -> Tensor:
    """[N, 1, H, W] to [N, H / 2, W / 2, 16], on which the stem is a 1x1 convolution."""
    windows = functional.pad(images[:, 0], (1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2)
    patches = windows.new_zeros(*windows.shape[:3], _PATCH_VALUES)
    patches[..., :9].unflatten(-1, (3, 3)).copy_(windows)
    return patches


def fused_pass(backbone: Backbone) -> FusedPass | None:
    """None for a backbone that the kernels do not cover. ReXNet's widths must be padded already."""
    model: Any = getattr(backbone, "model", None)
    if isinstance(backbone, TorchvisionEfficientNetB2):
        stem, *stages, tail = backbone.features
        blocks = [_torchvision_block(block) for stage in stages for block in stage]
    elif isinstance(model, RexNet):
        stem = nn.Sequential(model.stem.conv, model.stem.bn)
        *bottlenecks, tail = model.features
        blocks = [_rexnet_block(block) for block in bottlenecks]
    elif isinstance(model, EfficientNet) and _is_classic(model):
        stem = nn.Sequential(model.conv_stem, model.bn1)
        tail = nn.Sequential(model.conv_head, model.bn2)
        blocks = [_timm_block(block) for stage in model.blocks for block in stage]
    else:
        return None
    first = blocks[0]
    if first.expand or first.shortcut_channels or not _is_convolution(stem[0], sizes=[3], strides=[2]):
        return None
    blocks[0] = replace(first, plain=nn.Sequential(stem, first.plain), expand=stem[0], expand_norm=stem[1])
    return FusedPass(blocks, tail) if all(map(_suits_kernels, blocks)) else None


def _is_classic(model: Any) -> bool:
    """timm builds many families from this class. Only these layers make up the original EfficientNet."""
    blocks = [block for stage in model.blocks for block in stage]
    leaves = {type(layer) for layer in model.blocks.modules() if not list(layer.children())}
    return (
        {type(block) for block in blocks} <= {DepthwiseSeparableConv, InvertedResidual}
        and {leaf.__name__ for leaf in leaves} <= {"Conv2d", "SiLU", "Sigmoid", "Identity", "DropPath"}
        and all(hasattr(block.se, "conv_reduce") and not getattr(block, "conv_s2d", None) for block in blocks)
        and not any(getattr(block, "has_pw_act", False) for block in blocks)
        and isinstance(model.bn1, BatchNormAct2d)
        and model.conv_head is not None
    )


def _is_convolution(layer: nn.Conv2d, sizes: Sequence[int], strides: Sequence[int] = (1,)) -> bool:
    size = layer.kernel_size[0]
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.padding, layer.dilation) == ((size, size), (size // 2, size // 2), (1, 1))
        and size in sizes
        and layer.stride in [(stride, stride) for stride in strides]
        and layer.bias is None
        and layer.out_channels % VECTOR.value == 0
    )


def _suits_kernels(block: Block) -> bool:
    return (
        _is_convolution(block.depthwise, sizes=[3, 5], strides=[1, 2])
        and block.depthwise.groups == block.depthwise.out_channels
        and _is_convolution(block.project, sizes=[1])
        and all(layer.groups == 1 for layer in (block.expand, block.project) if layer)
    )


def _rexnet_block(block: Any) -> Block:
    gating = block.se
    return Block(
        plain=block,
        expand=block.conv_exp and block.conv_exp.conv,
        expand_norm=block.conv_exp and block.conv_exp.bn,
        depthwise=block.conv_dw.conv,
        depthwise_norm=block.conv_dw.bn,
        silu=False,
        squeeze_excite=gating and SqueezeExcite(gating.fc1, gating.bn, functional.relu, gating.fc2),
        project=block.conv_pwl.conv,
        project_norm=block.conv_pwl.bn,
        drop_path=block.drop_path,
        shortcut_channels=block.shortcut_channels,
    )


def _timm_block(block: Any) -> Block:
    expands = isinstance(block, InvertedResidual)
    project = block.conv_pwl if expands else block.conv_pw
    return Block(
        plain=block,
        expand=block.conv_pw if expands else None,
        expand_norm=block.bn1 if expands else None,
        depthwise=block.conv_dw,
        depthwise_norm=block.bn2 if expands else block.bn1,
        silu=True,
        squeeze_excite=SqueezeExcite(block.se.conv_reduce, None, functional.silu, block.se.conv_expand),
        project=project,
        project_norm=block.bn3 if expands else block.bn2,
        drop_path=block.drop_path,
        shortcut_channels=project.out_channels if block.has_skip else 0,
    )


def _torchvision_block(block: Any) -> Block:
    *expansion, depthwise, gating, (project, project_norm) = block.block
    return Block(
        plain=block,
        expand=expansion[0][0] if expansion else None,
        expand_norm=expansion[0][1] if expansion else None,
        depthwise=depthwise[0],
        depthwise_norm=depthwise[1],
        silu=True,
        squeeze_excite=SqueezeExcite(gating.fc1, None, functional.silu, gating.fc2),
        project=project,
        project_norm=project_norm,
        drop_path=block.stochastic_depth,
        shortcut_channels=project.out_channels if block.use_res_connect else 0,
    )
