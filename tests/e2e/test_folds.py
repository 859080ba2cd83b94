"""A competitor's loop: folds, comparing runs, a pseudo-label round, and a notebook's time limit."""

import itertools
import json
import shutil
from pathlib import Path

import polars as pl
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.cli import main
from fastbird.training import deadline
from tests.helpers import folder_bytes, job_of, train


@pytest.fixture(scope="module")
def five(corpus, shards):
    return train(shards, fold="all", epochs=1, out=corpus / "five")


def test_folds_hold_out_each_recording_once_and_pool(corpus, shards, five):
    assert [run.path.name for run in five] == [f"fold{fold}" for fold in range(5)]
    scores = pl.concat(run.out_of_fold for run in five)
    assert sorted(scores["file"]) == sorted(shards.index["file"])
    expected = fastbird.evaluate(scores, shards.index.select("file", label="primary")).metrics["roc_auc"]
    for given in (corpus / "five", five, [*five, five[0]]):
        found = fastbird.evaluate(given)
        assert found.rows == len(shards) and found.metrics["roc_auc"] == pytest.approx(expected)


def test_what_cannot_be_pooled_is_refused(shards, five):
    with pytest.raises(FastbirdError, match="held nothing out"):
        fastbird.evaluate([five[0], train(shards, fold=None, epochs=1)])
    with pytest.raises(FastbirdError, match="different lengths"):
        fastbird.evaluate([five[0], train(shards, {"plan.seconds": 1}, fold=1, epochs=1)])
    with pytest.raises(FastbirdError, match="--truth"):
        fastbird.evaluate(five[0].path / "oof.parquet")


def test_runs_shows_only_what_differs(five, run, capsys):
    table = fastbird.runs([*five[:2], run]).table
    assert table.columns == ["run", "fold", "epochs", "roc_auc", "cmap", "padded_cmap", "minutes"]
    assert table["fold", "epochs"].rows() == [("0", "1"), ("1", "1"), ("0", "6")]
    assert table["cmap"][2] == run.metrics["cmap"][-1] and (table["minutes"] > 0).all()
    shutil.copytree(five[0].path.parent, "runs/five")
    Path("runs/unfinished").mkdir()
    assert main(["runs"]) == 0 and "runs/five/fold4" in capsys.readouterr().out
    assert main(["runs", "--json"]) == 0 and len(json.loads(capsys.readouterr().out)) == 5


def test_each_fold_learns_from_its_own_teacher_and_the_sets_stay_untouched(corpus, shards, soundscapes, five):
    before = folder_bytes(soundscapes.path)
    tables = fastbird.annotate(soundscapes, model=corpus / "five", out="pseudo")
    assert folder_bytes(soundscapes.path) == before
    for fold in range(5):
        options = {"unlabelled": soundscapes, "tables": "pseudo", "init": corpus / "five", "fold": fold}
        job = job_of(shards, recipe="noisy-student", **options)
        assert job.sources.tables[0][1].path == tables[fold].path and job.init.path == five[fold].path
        assert not job.leaked and len(job.validation) == 5
    with pytest.raises(FastbirdError, match="none of them"):
        job_of(shards, init=corpus / "five", fold=None)
    with pytest.raises(FastbirdError, match="holds no side table"):
        job_of(shards, tables="pseudo")


def test_a_time_limit_stops_in_time_and_a_copy_without_hidden_files_resumes(shards, run, monkeypatch, caplog):
    minutes = itertools.count()
    monkeypatch.setattr(deadline, "time", type("Clock", (), {"monotonic": staticmethod(lambda: 60 * next(minutes))}))
    assert train(shards, epochs=6, out="first", time_limit="0.1h1m") is None
    assert 4 < next(minutes) <= 7 and Path("first/batch.png").exists()
    shutil.copytree("first", "copy", ignore=shutil.ignore_patterns(".*"))
    with caplog.at_level("INFO", "fastbird"):
        assert train(shards, epochs=6, out="copy").weights_sha256 == run.weights_sha256
    assert "Resuming copy" in caplog.text and "validation padded_cmap" in caplog.text
    with pytest.raises(FastbirdError, match="unit"):
        train(shards, time_limit="11")


def test_the_metric_that_is_shown_makes_no_other_run(shards):
    usual, other = (job_of(shards, {"validation.metric": metric}).identity for metric in ("roc_auc", "lrap"))
    assert usual.default_folder() == other.default_folder()


def test_labelled_soundscapes_validate_and_never_train(corpus, shards):
    field = fastbird.shard(corpus / "soundscapes", labels=corpus / "labels.csv", workers=1)
    run = train(shards, validate=field, fold=None, epochs=1)
    assert run.learnt.isdisjoint(field.index["audio_hash"]) and run.learnt >= set(shards.index["audio_hash"])
    predicted = fastbird.predict(corpus / "soundscapes", run).scores
    expected = fastbird.evaluate(predicted, corpus / "labels.csv").metrics["roc_auc"]
    assert run.metrics["roc_auc"][-1] == fastbird.evaluate(run).metrics["roc_auc"] == pytest.approx(expected)
    assert job_of(shards, validate=field, extra=field).leaked == len(field)
