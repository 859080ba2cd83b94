import shutil
from pathlib import Path

import numpy as np
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.cli.made_up_calls import recording
from fastbird.models.runtime import openvino
from fastbird.training.job import Job
from fastbird.training.options import Options
from tests.embedders import write_onnx
from tests.helpers import RATE, job_of, train, write_audio


def probe(shards, embedder, **options):
    return fastbird.train(shards, recipe="probe", embedder=embedder, device="cpu", **{"epochs": 2} | options)


@pytest.fixture(scope="module")
def fitted(corpus, shards, birdnet):
    copy = shutil.copy(birdnet, corpus / "Mine.tflite")
    run = probe(shards, copy, out=corpus / "probe")
    Path(copy).unlink()  # the run has its own
    return run


def test_it_learns_holds_out_its_fold_and_scores_low_where_there_is_no_bird(shards, fitted):
    assert fitted.manifest.metrics["roc_auc"] > 0.9 and fastbird.evaluate(fitted).rows == 5
    assert fitted.learnt.isdisjoint(shards.index.filter(fold=0)["audio_hash"])
    windows = np.stack([np.zeros(3 * RATE), recording([], 3, np.random.default_rng(0))])
    silence, wind = fitted.scorer().score(windows)
    assert not silence.any() and wind.max() < 0.4


def test_its_model_stands_alone_names_its_embedder_and_joins_an_ensemble(corpus, fitted, run):
    model = fastbird.export(fitted)
    assert "Mine.tflite, whose licence, CC BY-NC-SA 4.0, applies" in Path("model/NOTICE.txt").read_text()
    audio = recording([("riser", 6.2)], 7.3, np.random.default_rng(0)).astype(np.float32)
    file = write_audio("a.wav", audio, subtype="FLOAT")
    scores = fastbird.predict(file, model).scores
    assert scores["end"].to_list() == [3, 6, 7.3]
    windows = np.stack([audio[: 3 * RATE], audio[3 * RATE : 6 * RATE], audio[-3 * RATE :]])
    np.testing.assert_allclose(scores[fitted.classes], fitted.scorer().score(windows), atol=1e-4)

    both = fastbird.export([run, fitted], out="both")
    halves = fitted.scorer().score(np.stack([audio[: 3 * RATE], audio[2 * RATE : 5 * RATE]])).max(axis=0)
    expected = (halves + run.scorer().score(audio[None, : 5 * RATE])[0]) / 2
    np.testing.assert_allclose(fastbird.predict(file, both).scores[run.classes].row(0), expected, atol=1e-4)
    assert fastbird.predict(corpus / "soundscapes", model, format="kaggle").scores.height == 6
    with pytest.raises(FastbirdError, match="not quantised"):
        fastbird.export(fitted, int8=True, out="int8")


def test_it_resumes_and_trains_on(shards, birdnet, fitted):
    assert probe(shards, birdnet, epochs=1, out="run", time_limit=1e-3) is None
    with pytest.raises(FastbirdError, match="first fitted when an epoch ends"):
        fastbird.export("run")
    probe(shards, birdnet, epochs=1, out="run")
    assert probe(shards, birdnet, out="run").weights_sha256 == fitted.weights_sha256
    assert fastbird.Run("run/epoch-1").scorer().score(np.ones((1, 3 * RATE))).any()


def test_it_teaches_a_network(shards, fitted):
    student = train(shards, recipe="quick", teacher=fitted, epochs=1)
    assert student.recipe.needs_teacher and not student.recipe.is_probe
    with pytest.raises(FastbirdError, match="spectrogram=off"):
        job_of(shards, teacher=fitted)


@pytest.mark.parametrize("form", ["any length", "fixed length", "OpenVINO"])
def test_any_graph_from_a_waveform_to_an_embedding_serves(shards, form):
    path = write_onnx("tiny.onnx", "samples" if form == "any length" else 44_100)
    if form == "OpenVINO":
        openvino.save_model(openvino.Core().read_model(path), path := "tiny.xml")
    run = probe(shards, path, embedder_rate=22_050, window=2 if form == "any length" else None, epochs=1)
    assert run.recipe.plan.seconds == 2 and run.manifest.metrics["roc_auc"] > 0.9
    assert f"{path}, whose licence applies" in fastbird.export(run).summary()["notice"]


def test_what_does_not_fit_is_explained(shards, birdnet, fitted):
    plain = write_onnx("plain.onnx")
    for embedder, options, message in [
        (None, {}, "needs --embedder"),
        (plain, {}, "Add --embedder-rate"),
        (write_onnx("two.onnx", outputs=("a", "b")), {"embedder_rate": 8000}, "none is named embedding"),
        (birdnet, {"embedder_rate": 32_000}, "takes 48000 Hz"),
        (fitted.path / "embedder.xml", {"embedder_rate": 48_000}, "part of a run"),
        (birdnet, {"overrides": {"plan.seconds": "3s"}}, "plan.seconds"),
        (birdnet, {"micro_batch": 8}, "takes none of"),
        (birdnet, {"window": 5}, "window is 3 s"),
        (birdnet, {"init": fitted}, "fitted afresh"),
        (birdnet, {"overrides": {"spectrogram.mixup": True}}, "no spectrogram list"),
    ]:
        with pytest.raises(FastbirdError, match=message):
            probe(shards, embedder, **options)
    with pytest.raises(FastbirdError, match="--recipe probe"):
        job_of(shards, embedder=birdnet)
    folders = {
        fastbird.train(shards, recipe="probe", embedder=plain, embedder_rate=rate, window=1, epochs=1).path
        for rate in (32_000, 48_000)
    }
    assert len(folders) == 2


def test_a_recipe_file_sets_the_window_of_an_embedder_that_takes_any(shards):
    Path("mine.toml").write_text('extends = "probe"\n[plan]\nseconds = 2.0')
    options = Options(recipe="mine.toml", embedder=write_onnx("any.onnx"), embedder_rate=8000)
    assert Job(shards, options).recipe.plan.seconds == 2
