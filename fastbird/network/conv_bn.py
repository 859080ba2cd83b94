"""The inference form of a network: each batch norm folded into the convolution that feeds it."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fastbird.network.classifier import Classifier


@torch.no_grad()
def fold_batch_norms(network: Classifier, example: Tensor) -> Classifier:
    """A copy of a network in evaluation mode, without its batch norms; or the network, if its output would change."""
    copy = deepcopy(network)
    names = {module: name for name, module in copy.named_modules()}
    for convolution, norm in _pairs(copy, example):
        copy.set_submodule(names[convolution], fuse_conv_bn_eval(convolution, norm))
        copy.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))  # timm's hold their activation
    # It does where a convolution feeds something besides its batch norm.
    same = torch.allclose(copy(example).logits, network(example).logits, rtol=1e-3, atol=1e-3)
    return copy.requires_grad_(False) if same else network


def _pairs(network: nn.Module, example: Tensor) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []
    latest: list = [None, None]  # the last convolution and its output

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            latest[:] = module, output
        elif isinstance(module, nn.BatchNorm2d) and inputs[0] is latest[1]:
            pairs.append((latest[0], module))

    hooks = [module.register_forward_hook(watch) for module in network.modules()]
    network(example)
    for hook in hooks:
        hook.remove()
    return pairs
