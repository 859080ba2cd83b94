import inspect
import json

import click
import pytest

import fastbird
from fastbird.cli import main
from fastbird.cli.commands import commands
from tests.helpers import python


def test_the_demo_learns_its_calls(capsys):
    assert main(["demo", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["roc_auc"] > 0.95 and found["classes_present"] == 5


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from fastbird.cli import main; main(['train', '--help']); main(['--help']); print(*sys.modules)"
    )
    assert not {"numpy", "polars", "pydantic", "torch"} & set(python("-c", script).split())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("shard --src nowhere", "not a folder"),
        ("verify nowhere", "does not exist"),
        ("train", "fastbird shard"),
        ("train --data {shards} --device tpu", "--device"),
        ("train --data {shards} --set update.lr=high", "update.lr"),
        ("export {shards}", "is a shard set"),
        ("predict nowhere --model {model}", "does not exist"),
        ("predict {shards} --model {model}", "no audio files"),
        ("predict {shards}/../soundscapes --model {model} --hop 6", "--hop"),
        ("evaluate nowhere.parquet --truth {shards}/../labels.csv", "nowhere.parquet"),
        ("detect nowhere.csv", "nowhere.csv"),
        ("recipes sumx", "Did you mean sumix"),
        ("annotate {shards}", "--model"),
        ("train --data {shards} --recipe cad", "--unlabelled"),
        ("train --data {shards} --recipe sumix-distill", "--teacher"),
        ("train --data {shards} --recipe squeezeformer-finetune", "--init"),
        ("train --data {shards} --set targets.call_weights=true", "fastbird annotate"),
        ("train --data {shards} --noise {shards}", "no use for --noise"),
        ("predict {shards} --model {model} --blend rank", "--format kaggle"),
    ],
)
def test_a_mistake_gives_one_line_and_a_failing_exit(command, cause, shards, model, capsys):
    assert main(command.format(shards=shards.path, model=model.path).split()) == 1
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and cause in err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --fold 7", "--fold"),
        ("train --fold -1", "--fold"),
        ("train --loader fast", "--loader"),
        ("train --epoch 3", "--epochs"),
        ("train --set lr", "KEY=VALUE"),
        ("export run --weights 1,x", "--weights"),
        ("evaluate s.csv --truth t.csv --precision 2", "--precision"),
        ("predict --model model", "PATHS"),
        ("shrad", "shrad"),
        ("shard --src a --labels one --labels two", "--labels is given twice"),
        ("train --fused --no-fused", "given twice"),
        ("train --set epochs=1 --set epochs=2", "epochs is given twice"),
    ],
)
def test_a_wrong_use_gives_one_line_that_points_to_the_help(command, cause, capsys):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and cause in err and "--help" in err


@pytest.mark.parametrize("name", commands.commands)
def test_the_options_and_their_shown_defaults_are_the_functions(name, capsys):
    parameters, command = inspect.signature(getattr(fastbird, name)).parameters, commands.commands[name]
    only_from_python = {"encoder", "waveform", "spectrogram", "loss"}
    assert {each.name for each in command.params} - {"as_json"} == set(parameters) - only_from_python
    for option in command.params:
        if isinstance(option, click.Option) and not option.is_flag:
            default = parameters[option.name].default
            expected = None if default in (None, (), inspect.Parameter.empty) else str(default)
            assert option.get_help_extra(click.Context(command)).get("default") == expected
    assert main([name, "-h"]) == 0 and "--json" in capsys.readouterr().out


def test_only_what_was_given_reaches_the_function(monkeypatch):
    calls = []
    for name in ("train", "predict"):
        monkeypatch.setitem(vars(fastbird), name, lambda **options: calls.append(options) or {"done": 1})
    main(
        [
            "train",
            "--fold",
            "none",
            "--no-pretrained",
            "--no-fused",
            "--no-cuda-graphs",
            "--set",
            "a.b=2",
            "--set",
            "c=d",
        ]
    )
    main(["predict", "a", "--model", "m", "--embeddings", "--json"])
    switches = dict.fromkeys(["pretrained", "fused", "cuda_graphs"], False)
    assert calls[0] == {"fold": None, "overrides": {"a.b": 2, "c": "d"}} | switches
    assert (str(calls[1]["embeddings"]), calls[1]["out"]) == ("embeddings.parquet", "scores.csv")
    assert calls[1].keys() == {"paths", "model", "embeddings", "out", "part"}


def test_the_shell_completes_options_and_choices():
    words = {"_FASTBIRD_COMPLETE": "bash_complete", "COMP_WORDS": "fastbird shard --codec f", "COMP_CWORD": "3"}
    assert python("-m", "fastbird", **words).split() == ["plain,flac"]


def test_from_python_a_wrong_keyword_or_value_is_named():
    assert {"recipe", "epochs", "micro_batch"} <= set(inspect.signature(fastbird.train).parameters)
    with pytest.raises(fastbird.FastbirdError, match=r"train has no option named epoch\. Did you mean epochs"):
        fastbird.train(epoch=3)
    with pytest.raises(fastbird.FastbirdError, match="--fold should be less than 5, not 7"):
        fastbird.batches(fold=7)
    with pytest.raises(fastbird.FastbirdError, match="--codec should be 'flac' or 'wav', not 'mp3'"):
        fastbird.shard("audio", codec="mp3")
