import json

import pytest

from fastbird.cli import main
from tests.helpers import python


def test_the_demo_learns_its_calls(capsys):
    assert main(["demo", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["roc_auc"] > 0.95 and found["classes_present"] == 5


def test_help_imports_nothing_heavy():
    script = "import sys; from fastbird.cli import build_parser; build_parser().format_help(); print(*sys.modules)"
    assert not {"numpy", "polars", "pydantic", "torch"} & set(python("-c", script).split())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("shard --src nowhere", "not a folder"),
        ("verify nowhere", "does not exist"),
        ("train", "fastbird shard"),
        ("train --data {shards} --fold 7", "--fold"),
        ("train --data {shards} --device tpu", "--device"),
        ("train --data {shards} --loader fast", "--loader"),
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
