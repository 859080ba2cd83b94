from copy import deepcopy

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from fastbird import FastbirdError
from fastbird.network.padding import resized
from fastbird.training.build import build_step
from fastbird.training.losses import bce
from fastbird.training.step import Objective
from fastbird.training.world import World
from tests.helpers import CPU, batch_of, job_of, network_of


@pytest.mark.parametrize("arch", ["resnest50d", "eca_nfnet_l0", "regnety_040"])
def test_the_published_networks_trace_without_a_graph_break(arch, shards):
    torch.compiler.reset()
    network = build_step(job_of(shards, arch=arch), World(CPU), False, 8).update.network
    assert torch.compile(network, fullgraph=True, backend="eager")(torch.randn(2, 32, 40)).logits.shape == (2, 5)


def test_padded_rexnet_agrees_in_outputs_and_gradients_and_its_padding_stays_zero():
    torch.manual_seed(0)
    plain = network_of("rexnet150", 7).double()
    for weight in plain.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    padded = deepcopy(plain).tuned_for(CPU)
    padded.head.float(), plain.head.float()
    convolutions = [module for module in padded.modules() if isinstance(module, torch.nn.Conv2d)]
    assert all(module.out_channels % 8 == 0 for module in convolutions)
    assert sum(map(torch.numel, padded.parameters())) > sum(map(torch.numel, plain.parameters()))

    inputs, logits = torch.randn(4, 32, 40).double(), []
    for network in (plain, padded):
        torch.manual_seed(1)
        logits.append(network(inputs).logits)
        logits[-1].square().sum().backward()
    torch.testing.assert_close(*logits)
    for name, weight in padded.named_parameters():
        torch.testing.assert_close(
            weight.grad, resized(plain.get_parameter(name).grad, weight.shape), atol=1e-5, rtol=1e-5
        )

    torch.optim.AdamW(padded.parameters(), fused=True).step()
    saved = padded.unpadded(padded.state_dict())
    plain.load_state_dict(saved)
    for name, weight in padded.named_parameters():
        assert torch.equal(weight, resized(saved[name], weight.shape)), name


@pytest.mark.parametrize("arch", ["rexnet150", "efficientnet_b2"])
def test_network_and_loss_trace_without_a_graph_break(arch):
    torch.compiler.reset()
    objective = Objective(network_of(arch, 3).tuned_for(CPU), [(1.0, bce)])
    batch = batch_of(torch.randn(2, 32, 40), torch.rand(2, 3))
    assert torch.compile(objective, fullgraph=True, backend="eager", dynamic=False)(batch).isfinite()


@pytest.mark.parametrize(
    "arch", ["test_efficientnet", "timm/test_vit", "test_convnext", "test_mambaout", "densenet121"]
)
def test_any_timm_name_takes_both_input_lengths(arch):
    network = network_of(arch, 3).tuned_for(CPU)
    for frames in (40, 80):
        assert network(torch.randn(2, 32, frames)).logits.shape == (2, 3)


def test_efficientnet_b2_is_torchvisions_unless_timm_is_named():
    modules = [list(network_of(arch, 1).modules())[4] for arch in ("efficientnet_b2", "timm/efficientnet_b2")]
    assert isinstance(modules[0], torch.nn.Conv2d) and modules[0].in_channels == 1
    assert type(modules[1]).__module__.startswith("timm")


@pytest.mark.parametrize("arch", ["timm/test_resnet", "efficientnet_b2"])
def test_local_weights_load_with_the_colour_channels_summed(arch, tmp_path):
    source = timm.create_model("test_resnet") if "timm" in arch else torchvision.models.efficientnet_b2()
    safetensors.torch.save_file(source.state_dict(), tmp_path / "w.safetensors")
    loaded = list(network_of(arch, 3, True, tmp_path / "w.safetensors").parameters())
    given = list(source.parameters())
    torch.testing.assert_close(loaded[0], given[0].sum(1, keepdim=True))
    assert torch.equal(loaded[6], given[6])
    with pytest.raises(FastbirdError, match="does not hold weights"):
        network_of("test_vit", 3, True, tmp_path / "w.safetensors")


@pytest.mark.parametrize("arch", ["timm/test_resnet", "efficientnet_b2"])
def test_weights_that_cannot_be_had_stop_the_run(arch, monkeypatch):
    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", offline)
    with pytest.raises(FastbirdError, match=r"--weights FILE.*--no-pretrained"):
        network_of(arch, 3, True)


@pytest.mark.parametrize(("arch", "message"), [("resnet81", "Did you mean resnet18"), ("local-dir:x", "no network")])
def test_an_unknown_network_is_refused(arch, message):
    with pytest.raises(FastbirdError, match=message):
        network_of(arch, 3)
