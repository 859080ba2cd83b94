"""A run is the one that was asked for."""

from functools import partial

import pytest
import torch
from torch import nn

import fastbird
from fastbird import FastbirdError
from fastbird.training.identity import checksums_of
from fastbird.training.job import Job
from fastbird.training.options import Options
from tests import helpers
from tests.helpers import job_of, network_of


def louder(batch, generator, by=2.0):
    return batch._replace(inputs=batch.inputs * by)


def scaled(by):
    return lambda batch, generator: batch._replace(inputs=batch.inputs * by)


def encoder(width=4, activation=nn.ReLU, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(1, width, 3), activation())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda: {"waveform": [scaled(2)]}, lambda: {"waveform": [scaled(3)]}),
        (lambda: {"waveform": [partial(louder, by=2)]}, lambda: {"waveform": [partial(louder, by=3)]}),
        (lambda: {"waveform": [lambda batch, _: batch]}, lambda: {"waveform": [lambda batch, g: louder(batch, g)]}),
        (lambda: {"encoder": encoder()}, lambda: {"encoder": encoder(width=8)}),
        (lambda: {"encoder": encoder()}, lambda: {"encoder": encoder(activation=nn.GELU)}),
        (lambda: {"encoder": encoder()}, lambda: {"encoder": encoder(seed=1)}),
    ],
    ids=["closure", "partial", "code", "width", "layers", "weights"],
)
def test_other_parts_make_another_run_and_the_same_parts_do_not(shards, one, other):
    first, again, second = (Job(shards, Options(**parts())).identity.default_folder() for parts in (one, one, other))
    assert first == again != second


@pytest.mark.parametrize("arch", ["rexnet150", "efficientnet_b2", "timm/efficientnet_b0"])
def test_the_head_has_the_only_dropout(arch):
    network = network_of(arch, **{"network.drop_path": 0}).train()
    features = network.backbone(torch.randn(4, 1, 32, 32))
    assert torch.equal(network.backbone.pool(features), network.backbone.pool(features))
    assert network.head.dropout.p == 0.3


def test_a_student_takes_its_teachers_network_unless_told_otherwise(shards, run):
    like_the_teacher = {f"frontend.{key}": getattr(run.recipe.frontend, key) for key in ("n_fft", "hop", "n_mels")}
    student = partial(Options, recipe="sumix-distill", overrides=like_the_teacher, teacher=run.path)
    assert Job(shards, student()).recipe.network.arch == run.recipe.network.arch
    assert Job(shards, student(arch="resnet18")).recipe.network.arch == "resnet18"


def test_a_recipe_says_itself_that_it_needs_a_run_to_start_from(shards, tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "taxonomy-finetune"\n')
    (tmp_path / "my-finetune.toml").write_text('extends = "sumix"\n')
    with pytest.raises(FastbirdError, match="--init"):
        job_of(shards, recipe="mine.toml")
    assert job_of(shards, recipe="my-finetune.toml").steps


def test_set_reaches_adds_and_switches_off_any_entry():
    def kinds(slot, overrides):
        return [entry.kind for entry in getattr(fastbird.load_recipe("sumix", overrides), slot)]

    assert fastbird.load_recipe("sumix", {"loss.bce.weight": 2}).loss[0].weight == 2
    assert kinds("waveform", {"waveform.background-noise.p": 0.5}) == [*kinds("waveform", {}), "background-noise"]
    assert kinds("waveform", {"waveform.sumix": False}) == [kind for kind in kinds("waveform", {}) if kind != "sumix"]
    assert kinds("spectrogram", {"spectrogram": "none"}) == []


def test_settings_that_a_part_reads_from_a_class_or_a_module_count(monkeypatch):
    class Settings:
        gain = 1.0

    def from_a_class(batch):
        return batch._replace(inputs=batch.inputs * Settings.gain)

    def from_a_module(batch):
        return batch._replace(inputs=batch.inputs * helpers.RATE)

    for part, place, name in ((from_a_class, Settings, "gain"), (from_a_module, helpers, "RATE")):
        before = checksums_of(part)
        assert checksums_of(part) == before
        monkeypatch.setattr(place, name, 2.0)
        assert checksums_of(part) != before
