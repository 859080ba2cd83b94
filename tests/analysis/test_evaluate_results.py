import base64
import io
import re
from pathlib import Path

import polars as pl
import pytest
import soundfile

import fastbird
from fastbird import FastbirdError
from tests.helpers import Peak, tone, write_audio


def test_birdnets_results_are_scored_on_their_own_windows():
    Path("a.BirdNET.results.csv").write_text(
        "Start (s),End (s),Scientific name,Common name,Confidence,File\n"
        "3.0,6.0,Strix aluco,Tawny Owl,0.8,/cards/a.wav\n9.0,12.0,Strix aluco,Tawny Owl,0.3,/cards/a.wav\n"
    )
    Path("a.txt").write_text("4\t5\ttawny owl\n13\t14\ttawny owl\n1\t2\tWren\n")
    write_audio("audio/a.wav", tone(18))
    found = fastbird.evaluate("a.BirdNET.results.csv", "a.txt", audio="audio")
    assert found.rows == 6 and found.by_class["label", "roc_auc"].rows() == [("Wren", 0.5), ("tawny owl", 5.5 / 8)]


def test_the_report_stands_alone_and_its_errors_can_be_played(corpus, model):
    fastbird.predict(corpus / "soundscapes", model, out="scores.csv")
    found = fastbird.evaluate("scores.csv", corpus / "labels.csv", report="report.html")
    page = Path("report.html").read_text()
    assert f"{found.metrics['roc_auc']:.3f}" in page and page.count("<polyline") == found.summary()["classes_present"]
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    samples, rate = soundfile.read(io.BytesIO(base64.b64decode(re.search(r'audio/mpeg;base64,([^"]*)', page)[1])))
    assert len(samples) / rate == pytest.approx(5, abs=0.1) and samples.any()


@pytest.mark.parametrize("name", ["s.csv", "s.csv.ledger.csv"])
def test_evaluate_never_writes_over_its_scores(name):
    write_audio("a.wav", tone(1))
    fastbird.predict("a.wav", Peak(), out="s.csv")
    with pytest.raises(FastbirdError, match="is in use"):
        fastbird.evaluate("s.csv", pl.DataFrame({"file": ["a.wav"], "label": ["peak"]}), thresholds=name)
