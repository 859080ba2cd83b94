"""Zero-padding ReXNet's odd widths (41, 58, 75, ...) up to what tensor cores and SIMD units want.

Padded channels have zero weights on both sides. They carry zeros forward and get zero gradients, so the
function is unchanged and they stay zero under AdamW.
"""

import torch
from timm.models.rexnet import LinearBottleneck, RexNet
from torch import Tensor, nn
from torch.nn import functional

WIDTH_MULTIPLE = 8


class PaddedBottleneck(nn.Module):
    """timm's block, with a shortcut that carries only true channels.

    Its padding lines up with true channels of the wider output, whose gradients would otherwise reach it.
    """

    def __init__(self, block: LinearBottleneck) -> None:
        super().__init__()
        self.conv_exp = block.conv_exp
        self.conv_dw = block.conv_dw
        self.se = block.se
        self.act_dw = block.act_dw
        self.conv_pwl = block.conv_pwl
        self.drop_path = block.drop_path
        self.shortcut_channels = block.in_channels if block.use_shortcut else 0

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x[:, : self.shortcut_channels]
        for layer in (self.conv_exp, self.conv_dw, self.se, self.act_dw, self.conv_pwl):
            if layer is not None:
                x = layer(x)
        if not self.shortcut_channels:
            return x
        if self.drop_path is not None:
            x = self.drop_path(x)
        return x + functional.pad(shortcut, (0, 0, 0, 0, 0, x.shape[1] - self.shortcut_channels))


def resized(tensor: Tensor, shape: torch.Size) -> Tensor:
    """Cut, or padded with zeros, at the end of each axis."""
    margins = [side for have, want in zip(tensor.shape, shape, strict=True) for side in (want - have, 0)]
    return functional.pad(tensor, margins[::-1]) if any(margins) else tensor


def pad_widths(network: nn.Module, multiple: int = WIDTH_MULTIPLE) -> None:
    """Pad every ReXNet inside `network`, in place. Its input and its last feature map keep their widths."""
    for rexnet in [module for module in network.modules() if isinstance(module, RexNet)]:
        layers = [module for module in rexnet.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d)]
        for layer in layers:
            keep_output = layer in layers[-2:]  # the last convolution and its batch norm
            _pad_layer(layer, 1 if layer is layers[0] else multiple, 1 if keep_output else multiple)
        for place, block in enumerate(rexnet.features):
            if isinstance(block, LinearBottleneck):
                rexnet.features[place] = PaddedBottleneck(block)


def _pad_layer(layer: nn.Conv2d | nn.BatchNorm2d, input_multiple: int, output_multiple: int) -> None:
    outputs = len(layer.weight) + -len(layer.weight) % output_multiple
    if isinstance(layer, nn.BatchNorm2d):
        layer.num_features = outputs
    else:
        layer.out_channels = outputs
        layer.in_channels += -layer.in_channels % input_multiple
        layer.groups = outputs if layer.groups > 1 else 1
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.ndim:
            shape = [outputs, *tensor.shape[1:]]
            if isinstance(layer, nn.Conv2d) and tensor.ndim == 4:
                shape[1] = layer.in_channels // layer.groups
            tensor.data = resized(tensor.data, torch.Size(shape))
