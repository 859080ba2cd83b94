from pathlib import Path

import pytest

import fastbird
from fastbird import FastbirdError, load_recipe
from fastbird.cli import main
from tests.helpers import ROOT


def test_every_recipe_is_listed_and_prints_as_toml_that_loads(capsys):
    for name in fastbird.recipes():
        assert main(["recipes", name]) == 0
        Path("mine.toml").write_text(capsys.readouterr().out)
        assert fastbird.load_recipe("mine.toml") == fastbird.load_recipe(name)
        assert f"`{name}`" in (ROOT / "docs" / "recipes.md").read_text()


def test_the_default_is_the_published_recipe():
    recipe = load_recipe()
    mixes = [(spec.kind, spec.p) for spec in recipe.waveform + recipe.spectrogram]
    assert mixes == [("concatmix", 0.5), ("sumix", 1), ("mixup", 1), ("cutmix", 0.5)]
    assert (recipe.epochs, recipe.batch_size, recipe.window_samples) == (200, 336, 160_000)
    assert (recipe.update.lr, recipe.update.weight_decay, recipe.update.ema) == (1e-3, 1e-2, 0.999)
    assert (recipe.network.arch, recipe.network.drop_path, recipe.network.head.dropout) == ("rexnet150", 0.2, 0.3)


def test_a_file_extends_its_parent_and_overrides_come_last():
    Path("mine").mkdir()
    Path("mine/base.toml").write_text('extends = "sumix"\nspectrogram = []\n[update]\nlr = 0.01\n')
    Path("mine/child.toml").write_text('extends = "base.toml"\nepochs = 3\n')
    recipe = load_recipe("mine/child.toml", {"epochs": 4, "waveform.sumix.p": 0.25})
    assert (recipe.epochs, recipe.update.lr, recipe.update.ema, recipe.spectrogram) == (4, 0.01, 0.999, ())
    assert [spec.p for spec in recipe.waveform] == [0.5, 0.25]
    assert load_recipe(recipe, {"epochs": 5}).update == recipe.update


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epochs": True}, "epochs"),
        ({"epochs": 0}, "epochs"),
        ({"epoch": 3}, "Did you mean epochs"),
        ({"update.lrr": 0.1}, "Did you mean update.lr"),
        ({"update.lr": float("nan")}, "update.lr"),
        ({"waveform.sumx.p": 1}, "concatmix, sumix"),
        ({"waveform.sumix.p": 2}, "waveform.sumix.p"),
        ({"waveform": [{"kind": "trimx"}]}, "waveform.kind must be one of concatmix.*Did you mean trimix"),
        ({"waveform.sumix.gain": 1}, "no key waveform.sumix.gain.*takes: p, kind, min_gain.*mean waveform.sumix.m"),
        ({"network.head.kind": "atention"}, "network.head.kind must be one of linear.*Did you mean attention"),
        ({"network.head.width": 3}, "no key network.head.width. network.head takes: kind, dropout"),
        ({"update.schedule": "cosin"}, "one of constant, linear, cosine.*Did you mean cosine"),
        ({"update.perturbation.sise": 1}, "Did you mean update.perturbation.size"),
        ({"loss": [{"kind": "domain-contrast"}]}, "plan.unlabelled"),
        ({"loss": [{"kind": "cosine"}]}, "targets.unmixed"),
        ({"waveform.sumix.min_gain": 2}, "min_gain must not exceed max_gain"),
        ({"waveform": [{"kind": "sumix"}] * 2}, "same kind twice"),
        ({"frontend.f_max": 20_000}, "half the sample rate"),
        ({"epochs.x": 1}, "Cannot set"),
    ],
)
def test_a_mistake_names_its_key(overrides, message):
    with pytest.raises(FastbirdError, match=message):
        load_recipe(overrides=overrides)


def test_unknown_circular_and_malformed_recipes_are_refused():
    Path("loop.toml").write_text('extends = "loop.toml"')
    Path("bad.toml").write_text("epochs = = 1")
    for name, message in (("sumx", "Did you mean sumix"), ("loop.toml", "extends itself"), ("bad.toml", "line 1")):
        with pytest.raises(FastbirdError, match=message):
            load_recipe(name)


def test_the_default_heads_settings_need_no_kind():
    assert load_recipe("nocall", {"network.head.dropout": 0.5}).network.head.dropout == 0.5
