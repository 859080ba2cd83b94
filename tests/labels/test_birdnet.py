from pathlib import Path

import polars as pl
import pytest

import fastbird

FORMS = {
    "BirdNET.results.csv": (
        "Start (s),End (s),Scientific name,Common name,Confidence,File\n",
        "{start},{end},Strix aluco,Tawny Owl,{score},/cards/a.wav\n",
    ),
    "BirdNET.selection.table.txt": (
        "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tCommon Name\tSpecies Code\tConfidence\tBegin Path\t"
        "File Offset (s)\n",
        "1\tSpectrogram 1\t1\t{start}\t{end}\tTawny Owl\ttawowl1\t{score}\t/cards/a.wav\t{start}\n",
    ),
    "BirdNET.results.txt": ("", "{start}\t{end}\tStrix aluco, Tawny Owl\t{score}\n"),
    "BirdNET.results.r.csv": (
        "filepath,start,end,scientific_name,common_name,confidence,lat,lon,week\n",
        "/cards/a.wav,{start},{end},Strix aluco,Tawny Owl,{score},-1,-1,-1\n",
    ),
    "BirdNET.results.kaleidoscope.csv": (
        "INDIR,FOLDER,IN FILE,OFFSET,DURATION,scientific_name,common_name,confidence\n",
        "/,cards,a.wav,{start},{window},Strix aluco,Tawny Owl,{score}\n",
    ),
}


@pytest.mark.parametrize("window", [3, 5])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_keeps_its_own_windows_and_a_silent_recording_is_a_miss(form, window):
    header, line = FORMS[form]
    detections = [
        {"start": window * at, "end": window * (at + 1), "score": score} for at, score in ((1, 0.9), (2, 0.4))
    ]
    Path("results").mkdir()
    Path(f"results/a.{form}").write_text(header + "".join(line.format(window=window, **each) for each in detections))
    Path("names.csv").write_text("species_code,sci_name,primary_com_name\ntawowl1,Strix aluco,Tawny Owl\n")
    truth = pl.DataFrame(
        {"file": ["a.wav", "b.wav"], "start": [window + 1, 1], "end": [window + 2, 2], "label": "tawowl1"}
    )
    found = fastbird.evaluate("results", truth, taxonomy="names.csv")
    assert found.rows == 4
    assert found.thresholds["threshold", "precision", "recall"].row(0) == pytest.approx((0.9, 1, 0.5), abs=1e-3)
