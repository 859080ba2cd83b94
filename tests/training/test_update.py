from copy import deepcopy

import pytest
import torch

from fastbird.recipe.learning import AdamwSpec, PerturbationSpec
from fastbird.training.cuda_graphs import Graphs
from fastbird.training.update import Update
from fastbird.training.world import World
from tests.helpers import CPU, network_of


@pytest.mark.parametrize(
    ("schedule", "late"), [("constant", [1, 1, 1]), ("linear", [1, 0.5, 0.1]), ("cosine", [1, 0.5, 0.02447])]
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, late):
    network = network_of("test_resnet")
    update = Update(network, AdamwSpec(lr=1.0, weight_decay=0.0, warmup=0.1, schedule=schedule), World(CPU), 100)
    moved = []
    for step in (0, 4, 10, 55, 91):
        before = network.head.linear.bias[0].item()
        network.head.linear.bias.grad = torch.ones(3)  # so that Adam moves it by the rate
        update.apply(step, Graphs())
        moved.append(before - network.head.linear.bias[0].item())
    assert moved == pytest.approx([0.1, 0.5, *late], abs=1e-4)


def test_perturbation_takes_the_gradient_uphill_and_leaves_no_other_trace():
    network, inputs = (
        network_of("test_resnet", **{"network.drop_path": 0, "network.head.dropout": 0}),
        torch.randn(4, 32, 40),
    )

    def accumulate(model=network):
        (loss := model(inputs).logits.square().mean()).backward()
        return loss.detach()

    twin = deepcopy(network)
    plain_loss, once = accumulate(twin), deepcopy(twin.state_dict())
    plain_gradient = twin.head.linear.weight.grad
    for weight in twin.parameters():
        weight.data += 0.2 * torch.nn.functional.normalize(weight.grad.flatten(), dim=0).view_as(weight)
    twin.zero_grad()
    accumulate(twin)

    update = Update(network, AdamwSpec(perturbation=PerturbationSpec()), World(CPU), 100)
    with update.gradients.collecting():
        accumulate()
    torch.testing.assert_close(network.head.linear.weight.grad, plain_gradient)
    with update.perturbed(Graphs()), update.gradients.collecting():
        assert accumulate() > plain_loss
    torch.testing.assert_close(network.state_dict(), once, atol=0, rtol=0)
    for ours, theirs in zip(network.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)
    assert [update.perturbs(14), update.perturbs(15)] == [False, True]
