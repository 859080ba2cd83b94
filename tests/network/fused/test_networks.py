"""The fused pass over whole networks, against the plain one."""

from copy import deepcopy
from functools import partial

import pytest
import timm
import torch
from torch import nn

from tests.helpers import network_of, python
from tests.kernel_checks import DEVICE, HALF_PRECISIONS, imitate_half_precision, relative_error

pytest.importorskip("triton")
from fastbird.network.fused.networks import fused_pass

SHAPE = (16, 128, 313) if DEVICE == "cuda" else (6, 18, 35)


def shallow(arch, monkeypatch):
    """With one or two blocks in each stage, which is every kind of block, and with norms that are not the identity."""
    depth = {"rexnet150": {"depth_mult": 0.4}}.get(arch, {})
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **depth))
    torch.manual_seed(0)
    network = network_of(arch, **{"network.head.dropout": 0, "network.drop_path": 0.4})
    if arch != "rexnet150":
        stages = network.backbone.features[1:-1] if arch == "efficientnet_b2" else network.backbone.model.blocks
        for number, stage in enumerate(stages):
            del stage[2 if number < 3 else 1 :]
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias, 0, 0.3)
    if arch == "timm/efficientnet_b0":
        network.freeze(0.5)
    return network.tuned_for(torch.device(DEVICE))


def results(network, spectrograms, dtype, fused):
    network = deepcopy(network)
    network.fused_backbone = fused_pass(network.backbone) if fused else None
    forward = network.fused_backbone or network.backbone.to(torch.float64 if dtype == torch.float64 else torch.float32)
    images = network.as_images(spectrograms.double() if dtype == torch.float64 else spectrograms)
    autocast = torch.autocast(DEVICE, dtype, enabled=dtype.itemsize == 2)
    torch.manual_seed(1)
    with autocast:
        features = forward(images)
    (features * torch.arange(features.numel(), device=DEVICE).sin().view(features.shape)).mean(1).sum().backward()
    weights = list(network.backbone.parameters())
    assert all((weight.grad is not None) == weight.requires_grad for weight in weights)
    learning = [weight for weight in weights if weight.requires_grad]
    assert not any(weight.grad[weight == 0].any() for weight in learning if weight.ndim == 4), "the padding would move"
    statistics = torch.cat([buffer.flatten().double() for buffer in network.buffers()])
    network.eval()
    with autocast, torch.no_grad():
        evaluated = forward(images)
    return features, torch.cat([weight.grad.flatten() for weight in learning]), statistics, evaluated


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("rexnet150", torch.float32),
        ("rexnet150", HALF_PRECISIONS[0]),
        ("timm/efficientnet_b0", torch.float16),
        pytest.param("efficientnet_b2", HALF_PRECISIONS[0], marks=pytest.mark.gpu),  # slow under the interpreter
    ],
)
def test_is_as_near_to_float64_as_the_plain_pass(arch, dtype, monkeypatch):
    imitate_half_precision(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # A GPU draws otherwise in float64.
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda x, p: x.copy_(torch.rand(x.shape) < p))
    network, spectrograms = shallow(arch, monkeypatch), torch.randn(SHAPE, device=DEVICE)
    exact = results(network, spectrograms, torch.float64, False)
    plain, fused = (map(relative_error, results(network, spectrograms, dtype, way), exact) for way in (False, True))
    for ours, theirs in zip(fused, plain, strict=True):
        assert ours < 1.5 * theirs + 1e-3


@pytest.mark.parametrize(
    ("arch", "covered"),
    [
        ("rexnet_100", True),
        ("efficientnet_b1", True),
        ("tf_efficientnet_b0", False),  # pads on one side
        ("efficientnet_lite0", False),
        ("efficientnet_es", False),
        ("mixnet_s", False),
        ("test_efficientnet_gn", False),
        ("test_resnet", False),
    ],
)
def test_other_networks_are_left_to_the_plain_pass(arch, covered):
    with torch.device("meta"):
        assert bool(fused_pass(network_of(arch).tuned_for(torch.device("meta")).backbone)) == covered


@pytest.mark.parametrize("card", [75, 80, 90])
def test_compiles_with_no_spills(card):
    """tools/check-kernels adds the other tiles, networks and Tritons."""
    options = ["--card", card, "--first-tiles", "--arch", "rexnet150", "timm/efficientnet_b0"]
    printed = python("-m", "benchmarks.compiling", *options, TRITON_INTERPRET="0")
    assert int(printed.split(": ")[1].split()[0]) > 25


def test_a_step_moves_under_75_gigabytes():
    assert float(python("-m", "benchmarks.traffic", TRITON_INTERPRET="0").split()[-2]) < 75
