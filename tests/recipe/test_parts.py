"""Every kind that the schema takes must be built, and work. A new one is tried here with no change to this file."""

from dataclasses import dataclass

import pytest
import torch

import fastbird
from fastbird.augment.registry import TRANSFORMS
from fastbird.network.heads import HEADS
from fastbird.recipe.learning import LossSpec
from fastbird.recipe.networks import HeadSpec
from fastbird.recipe.spec import kinds_in
from fastbird.recipe.transforms import SpectrogramSpec, WaveformSpec
from fastbird.training.job import Job
from fastbird.training.losses import LOSSES
from fastbird.training.options import Options
from tests.helpers import ROOT, batch_of, network_of, python


@pytest.mark.parametrize("kind", [kind for kind in kinds_in(HeadSpec) if kind != "probe"])  # which has no backbone
def test_a_head_gives_fp32_logits_and_carries_its_classes_over_by_name(kind):
    source, target = (network_of("test_resnet", classes, **{"network.head.kind": kind}).eval() for classes in (3, 2))
    for weight in source.head.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    target.start_from(source, ["a", "b", "c"], ["c", "a"])
    spectrograms = torch.randn(2, 64, 64)
    torch.testing.assert_close(target(spectrograms).logits, source(spectrograms).logits[:, [2, 0]])
    with torch.autocast("cpu", torch.bfloat16):
        output = target(spectrograms)
    assert output.logits.dtype == torch.float32 and output.embedding.shape == (2, target.head.width)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(kind, (32, 4000)) for kind in kinds_in(WaveformSpec)]
    + [(kind, (32, 16, 40)) for kind in kinds_in(SpectrogramSpec)],
)
def test_a_transform_changes_the_inputs_of_each_list_that_takes_it(kind, shape):
    torch.manual_seed(0)
    plain = batch_of(torch.randn(shape), torch.eye(32))
    batch = plain._replace(noise=torch.randn(shape), soundscapes=plain._replace(inputs=torch.randn(shape)))
    changed = fastbird.transform(kind)(batch).inputs
    assert changed.isfinite().all() and not torch.equal(changed, plain.inputs)


def test_the_schema_takes_the_kinds_that_are_built_and_no_others():
    assert set(kinds_in(LossSpec)) == set(LOSSES)
    assert set(kinds_in(HeadSpec)) == {kind for spec in HEADS for kind in kinds_in(spec)}
    assert {*kinds_in(WaveformSpec), *kinds_in(SpectrogramSpec)} == {
        kind for spec in TRANSFORMS for kind in kinds_in(spec)
    }


def test_a_new_training_option_joins_the_runs_identity(shards):
    @dataclass(frozen=True, kw_only=True)
    class Later(Options):
        balance: float = 0.0

    usual, unused, used = (Job(shards, each).identity for each in (Options(), Later(threads=1), Later(balance=0.5)))
    assert usual == unused != used


def test_the_reference_of_keys_is_up_to_date():
    assert python(ROOT / "tools" / "recipe-keys") == (ROOT / "docs" / "recipe-keys.md").read_text()
