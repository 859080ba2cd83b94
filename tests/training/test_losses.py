"""Loss terms, heads and the update rule, against values worked out independently."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from torch.distributions import Bernoulli, kl_divergence

from fastbird.network.heads import Output
from fastbird.recipe.learning import DomainContrastSpec
from fastbird.training import losses
from tests.helpers import batch_of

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


def test_focal_loss_scales_bce_by_the_squared_error():
    logits = torch.tensor([[0.0, 2.0, -1.0]])
    batch = batch_of(logits, torch.tensor([[1.0, 0.0, 1.0]]), weights=torch.tensor([[1.0, 2.0, 0.0]]))
    wrong = 1 / (1 + np.exp(-2))
    expected = (0.25 * np.log(2) - 2 * wrong**2 * np.log(1 - wrong)) / 3
    assert losses.focal(Output(logits, logits), batch, gamma=2).item() == pytest.approx(expected)
