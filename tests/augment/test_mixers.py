import pytest
import torch

from fastbird.augment.mixers import mixed, partners
from fastbird.augment.registry import build_transform
from fastbird.recipe.transforms import ConcatmixSpec, CutmixSpec, MixupSpec, SumixSpec
from tests.helpers import batch_of

ROWS = 12
SPECS = [ConcatmixSpec(), SumixSpec(), MixupSpec(), CutmixSpec()]


@pytest.fixture(autouse=True, params=range(3))
def seed(request):
    torch.manual_seed(request.param)


def tagged(spec, **fields):
    """Row i has class i, and its input says which row it is."""
    if spec.kind == "cutmix":
        return batch_of(torch.arange(ROWS).float().view(-1, 1, 1).expand(-1, 16, 20), torch.eye(ROWS), **fields)
    return batch_of(torch.eye(ROWS), torch.eye(ROWS), **fields)


def test_concatmix_follows_each_row_with_the_one_a_fixed_way_before():
    out = build_transform(SPECS[0])(tagged(SPECS[0]))
    first, second = out.inputs.split(ROWS, dim=1)
    assert torch.equal(first, torch.eye(ROWS))
    assert any(torch.equal(second, first.roll(shift, 0)) for shift in range(1, ROWS))
    assert torch.equal(out.targets, first + second)


def test_concatmix_draws_every_shift_but_zero():
    batch = tagged(SPECS[0])
    assert {int(-partners(batch, shifted=True)[0] % ROWS) for _ in range(300)} == set(range(1, ROWS))


def test_sumix_targets_follow_the_gains():
    out = build_transform(SPECS[1])(tagged(SPECS[1]))
    torch.testing.assert_close(out.targets, (2 * out.inputs).clamp(max=1))
    gains = out.inputs[(out.inputs > 0).sum(1) == 2]
    assert gains[gains > 0].min() >= 0.3 and gains.max() <= 1 and gains[gains > 0].std() > 0.1


def test_mixup_targets_mix_as_the_inputs_do():
    out = build_transform(SPECS[2])(tagged(SPECS[2]))
    torch.testing.assert_close(out.targets, out.inputs)
    torch.testing.assert_close(out.targets.sum(1), torch.ones(ROWS))
    assert out.targets.diagonal().std() > 0.1


def test_cutmix_targets_are_the_true_areas_of_one_box():
    batch = tagged(SPECS[3])
    out = build_transform(SPECS[3])(batch)
    areas = torch.nn.functional.one_hot(out.inputs.long(), ROWS).float().mean(dim=(1, 2))
    torch.testing.assert_close(out.targets, areas)
    box = (out.inputs != batch.inputs).any(0)
    assert box.any() and torch.equal(box, box.any(1)[:, None] & box.any(0))


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.kind)
def test_rows_mix_only_within_their_domain_and_only_if_mixable(spec):
    domain, mixable = torch.arange(ROWS) % 2, torch.arange(ROWS) >= 3
    batch = tagged(spec, domain=domain, mixable=mixable)
    out = build_transform(spec)(batch)
    allowed = (domain[:, None] == domain) & mixable[:, None] & mixable | torch.eye(ROWS, dtype=torch.bool)
    assert not out.targets[~allowed].any()
    assert torch.equal(out.targets[:3], batch.targets[:3])
    assert torch.equal(out.inputs[:3, ..., : batch.inputs.shape[-1]], batch.inputs[:3])


def test_weights_follow_the_rows_that_have_the_class():
    targets = torch.tensor([[1.0, 1, 0, 0, 0], [1, 0, 0, 0, 1]])
    weights = torch.tensor([[2.0, 3, 1, 0, 0], [4, 9, 2, 5, 7]])
    out = mixed(batch_of(targets, targets, weights=weights), targets, torch.tensor([1, 0]), 0.75, 0.25)
    assert out.weights[0].tolist() == [2.5, 3, 1.5, 2.5, 7]
    assert out.targets[0].tolist() == [1, 0.75, 0, 0, 0.25]
