"""Loss terms, heads and the update rule, against values worked out independently."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from torch.distributions import Bernoulli, kl_divergence

from fastbird import Frontend, load_recipe
from fastbird.network.folding import folded
from fastbird.network.heads import Output
from fastbird.network.squeezeformer import rotated, side_by_side
from fastbird.recipe.learning import AdamwSpec, DomainContrastSpec, PerturbationSpec
from fastbird.training import losses
from fastbird.training.graphs import Graphs
from fastbird.training.update import Update
from fastbird.training.world import World
from tests.helpers import CPU, batch_of, network_of

LOGITS = torch.tensor([[2.0, -1, 0.5], [-3, 0, 1]])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def bce_of(logits, targets):
    return -(targets * np.log(expit(logits)) + (1 - targets) * np.log(expit(-logits)))


def test_bce_is_smoothed_and_weighted():
    targets, weights = np.array([[1.0, 0, 0], [0, 1, 1]]), np.array([[1.5, 1, 0], [1, 0.3, 1]])
    batch = batch_of(LOGITS, torch.tensor(targets).float(), weights=torch.tensor(weights).float())
    expected = (weights * bce_of(LOGITS.numpy(), np.where(targets, 0.95, 0.05))).mean()
    assert losses.bce(Output(LOGITS, LOGITS), batch, smoothing=0.1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("targets", "weights", "expected"),
    [
        ([1, 0, 1], [1, 1, 1], -np.log(softmax([2, -1, 0.5, 0])[[0, 2]]).mean()),
        ([0, 0, 0], [1, 1, 1], -np.log(softmax([2, -1, 0.5, 0])[3])),
        ([0, 0, 0], [0, 1, 0], -np.log(softmax([-1, 0])[1])),
        ([0, 0, 0], [0, 0, 0], 0),
    ],
    ids=["two birds", "no bird", "one class checked", "unlabelled"],
)
def test_cross_entropy_has_a_no_bird_logit_at_zero(targets, weights, expected):
    batch = batch_of(LOGITS[:1], torch.tensor([targets]).float(), weights=torch.tensor([weights]).float())
    assert losses.cross_entropy(Output(LOGITS[:1], LOGITS), batch) == pytest.approx(expected, rel=1e-5)


def test_distillation_is_a_bernoulli_divergence_each_way():
    batch, output = batch_of(LOGITS, LOGITS, teacher=torch.randn(2, 3) * 3), Output(LOGITS, LOGITS)
    student, teacher = Bernoulli(logits=LOGITS), Bernoulli(logits=batch.teacher)
    torch.testing.assert_close(losses.kl_student_teacher(output, batch), kl_divergence(student, teacher).mean())
    torch.testing.assert_close(losses.kl_teacher_student(output, batch), kl_divergence(teacher, student).mean())


def test_a_family_is_present_when_any_of_its_species_is():
    term, targets = (losses.TaxonTerm(3, ["owls", "wrens", "owls"]), torch.tensor([[0.75, 0, 0.5], [0, 0.3, 0]]))
    expected = bce_of(term.linear(LOGITS).detach().numpy(), np.array([[1, 0], [0, 0.3]])).mean()
    assert term(Output(LOGITS, LOGITS), batch_of(LOGITS, targets)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("positives", ["other-domain", "same-domain"])
def test_domain_contrast(positives):
    features, domain = torch.randn(6, 4), np.array([0, 0, 0, 1, 1, 1])
    vectors = features.double().numpy()
    if positives == "same-domain":
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    paid = []
    for row in range(6):
        rest = np.delete(np.arange(6), row)
        mass, same = softmax(vectors[rest] @ vectors[row] / 0.1), domain[rest] == domain[row]
        paid.append(-np.log(mass[same]).mean() if positives == "same-domain" else -np.log(mass[~same].sum()))
    batch, spec = (batch_of(features, features, domain=torch.tensor(domain)), DomainContrastSpec(positives=positives))
    assert losses.domain_contrast(Output(features, features), batch, spec) == pytest.approx(np.mean(paid), rel=1e-4)
    assert losses.domain_contrast(Output(features, 100 * features), batch, spec).isfinite()


def test_cosine_counts_only_unmixed_rows_that_have_a_teacher():
    term = losses.CosineTerm(2, 2)
    term.linear = torch.nn.Identity()
    ours, theirs = torch.tensor([[1.0, 0]] * 3), torch.tensor([[3.0, 4], [-1, 0], [0, 0]])
    batch = batch_of(ours, ours, embedding=theirs, mixable=torch.tensor([False, True, False]))
    assert term(Output(ours, ours), batch) == pytest.approx(1 - 3 / 5)


def head_of(kind):
    head = network_of("test_resnet", 3, **{"network.head.kind": kind}).head.eval().requires_grad_(False)
    grid = torch.randn(2, 4, 5, 96)
    return head, grid, head(grid, grid.mean(dim=(1, 2)))


def test_the_attention_head_gives_each_class_its_own_queries_and_weights():
    head, grid, output = head_of("attention")
    keys, values = head.keys_and_values(grid[1].reshape(20, 96)).numpy().reshape(20, 2, 24, 32).swapaxes(0, 1)
    heard = [softmax(keys[:, at] @ head.queries[at, 2].numpy() / math.sqrt(32)) @ values[:, at] for at in range(24)]
    expected = np.concatenate(heard) @ head.per_class.weight[2].numpy() + head.per_class.bias[2].item()
    assert output.logits[1, 2] == pytest.approx(expected, abs=1e-5)


def test_the_sound_event_head_pools_frame_logits_by_attention_over_time():
    head, grid, output = head_of("sound-event")
    frames = grid[0].numpy().mean(axis=0)
    logits = frames @ head.linear.weight[1].numpy() + head.linear.bias[1].item()
    np.testing.assert_allclose(output.frames[0, :, 1], logits, atol=1e-5)
    assert output.logits[0, 1] == pytest.approx(softmax(frames @ head.attention.weight[1].numpy()) @ logits, abs=1e-5)


def test_the_bands_head_starts_low_and_keeps_frequencies_apart():
    _, grid, output = head_of("bands")
    rows = grid[0].numpy().mean(axis=1)
    bands = ((rows[:-1] + rows[1:]) / 2).T.ravel()  # four rows make three bands
    np.testing.assert_allclose(output.embedding[0], bands / np.linalg.norm(bands), atol=1e-6)
    assert (output.logits.sigmoid() < 0.05).all()


def test_the_bottleneck_is_the_embedding():
    head, grid, output = head_of("bottleneck")
    narrowed = np.maximum(head.bottleneck[0](grid.mean(dim=(1, 2))).numpy(), 0)  # a new batch norm changes nothing
    np.testing.assert_allclose(output.embedding, narrowed, atol=1e-4)
    assert narrowed.shape == (2, 512) and torch.equal(output.logits, head.linear(output.embedding))


def test_rotary_positions_turn_pairs_as_complex_numbers():
    vectors = torch.randn(7, 8)
    turned = (vectors[:, :4] + 1j * vectors[:, 4:]).numpy() * np.exp(1j * np.outer(range(7), [1, 0.1, 0.01, 0.001]))
    np.testing.assert_allclose(rotated(vectors), np.c_[turned.real, turned.imag], atol=1e-5)


def test_the_squeezeformer_has_its_published_shape_and_halves_time_once():
    backbone = network_of("squeezeformer", 3, **{"network.pretrained": False}).backbone
    assert (len(backbone.fine), len(backbone.coarse)) == (7, 10)
    for block, heads, kernel in ((backbone.fine[0], 4, 15), (backbone.coarse[0], 8, 7)):
        assert [part.share for part in block] == [0.5, 0.25, 0.5, 0.25]
        assert block[0].branch.out.in_features == 32 * heads and block[1].branch[0].out_features == 800
        assert block[2].branch[2].convolution.kernel_size == (1, kernel)
    assert backbone(torch.randn(2, 1, 128, 20)).shape == (2, 200, 1, 10)
    raw = torch.tensor([[[1.0], [3.0]]])
    np.testing.assert_allclose(side_by_side(raw)[0], [[1, -1, 0], [3, 1, 0.5]], atol=1e-3)
    residual, x = backbone.fine[0][1].requires_grad_(False), torch.randn(1, 3, 200).expand(500, -1, -1)
    skipped = (residual(x) - torch.nn.functional.layer_norm(x, [200])).abs().amax(dim=(1, 2)) < 1e-5
    assert float(skipped.float().mean()) == pytest.approx(0.2, abs=0.06)


def test_a_resize_is_for_one_window():
    resized = Frontend(load_recipe(overrides={"frontend.size": [40, 50]}))
    assert [resized(torch.randn(1, samples)).shape[1:] for samples in (160_000, 320_000)] == [(40, 50), (40, 100)]


@pytest.mark.parametrize("arch", ["rexnet150", "efficientnet_b2"])
def test_a_teachers_inference_form_has_no_batch_norm_and_the_same_output(arch):
    network, inputs = network_of(arch).tuned_for(CPU), torch.randn(4, 32, 40)
    network(inputs)
    lean = folded(network.eval(), inputs)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in lean.modules())
    other = torch.randn(2, 32, 80)
    torch.testing.assert_close(lean(other).logits, network(other).logits, atol=1e-3, rtol=1e-3)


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
