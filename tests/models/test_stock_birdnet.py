import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.cli import main
from tests.embedders import LABELS, SAMPLES, litert_probabilities, write_onnx
from tests.helpers import job_of, python, write_audio


def test_it_scores_as_litert_does_and_pads_the_last_window(birdnet):
    audio = np.random.default_rng(0).normal(0, 0.1, round(2.4 * SAMPLES)).astype(np.float32)
    write_audio("a.wav", audio, 48_000, subtype="FLOAT")
    assert main(["predict", "a.wav", "--model", str(birdnet)]) == 0
    scores = pl.read_csv("scores.csv")
    assert scores.columns[3:] == LABELS and scores["end"].to_list() == [3, 6, 7.2]
    expected = litert_probabilities(birdnet, np.pad(audio, (0, 3 * SAMPLES - len(audio))).reshape(3, -1))
    assert expected.std() > 0.1
    np.testing.assert_allclose(scores[LABELS], expected, atol=1e-4)


def test_species_are_chosen_by_any_name_and_keep_it_in_later_commands(corpus, birdnet):
    Path("species.txt").write_text("avis riserus\nThe hooter\nAvis fallerus_The faller\n")
    every = fastbird.predict(corpus / "soundscapes", birdnet, out="scores.csv").scores
    chosen = fastbird.predict(corpus / "soundscapes", birdnet, species="species.txt", out="scores.csv").scores
    assert chosen.equals(every.select("file", "start", "end", *LABELS[:3]))
    found = fastbird.evaluate("scores.csv", corpus / "labels.csv", taxonomy=corpus / "eBird_Taxonomy.csv")
    assert (
        found.by_class["label"].to_list() == ["faller", "hooter", "riser"] and (found.by_class["positives"] > 0).all()
    )
    fastbird.detect("scores.csv", threshold=0, species=["The hooter"], out="found")
    assert pl.read_csv("found/detections.csv")["scientific"].unique().to_list() == ["Avis hooterus"]


def test_its_labels_must_be_its_own(birdnet, corpus):
    shutil.copy(birdnet, "alone.tflite")
    Path("few.txt").write_text("\n".join(LABELS[1:]))
    for model, options, message in [
        ("alone.tflite", {}, "--label-file"),
        ("alone.tflite", {"label_file": "few.txt"}, "the model has 7 classes"),
        (write_onnx("other.onnx"), {}, "--recipe probe"),
        ("few.txt", {}, "not a file that ends in"),
        (shutil.copy("few.txt", "text.tflite"), {}, "cannot read"),
    ]:
        with pytest.raises(FastbirdError, match=message):
            fastbird.predict(corpus / "soundscapes", model, **options)


def test_it_annotates_sets_of_another_rate_under_their_names(birdnet, own_shards, soundscapes):
    table = fastbird.annotate(own_shards, model=birdnet).read()
    assert table.columns[3:] == own_shards.classes
    file = own_shards.index["file"][0]
    source = write_audio("source.wav", np.concatenate(list(own_shards.audio(0))), subtype="FLOAT")
    expected = fastbird.predict(source, birdnet).scores[LABELS[:5]]
    np.testing.assert_allclose(table.filter(file=file)[own_shards.classes], expected, atol=1e-4)

    fastbird.annotate(soundscapes, model=birdnet)  # which has no classes of its own
    job = job_of(own_shards, recipe="noisy-student", unlabelled=soundscapes)
    assert np.isfinite(job.sources.annotations.scores.values).all()


def test_it_needs_no_torch(corpus, birdnet):
    call = f"fastbird.predict({str(corpus / 'soundscapes')!r}, {str(birdnet)!r})"
    assert python("-c", f"import sys, fastbird; {call}; print('torch' in sys.modules)").strip() == "False"
