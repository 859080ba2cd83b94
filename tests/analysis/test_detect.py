from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile

import fastbird
from fastbird import FastbirdError
from fastbird.cli import main
from tests.helpers import RATE, Peak, results_in, tone, write_audio

SCORES = pl.DataFrame(
    {
        "file": ["x/a.wav"] * 4 + ["y/a.wav", "y/quiet.wav"],
        "start": [0.0, 5, 10, 15, 0, 0],
        "end": [5.0, 10, 15, 20, 5, 5],
        "owl": [0.6, 0.9, 0.1, 0.7, 0.8, 0.0],
        "wren": [0.1, 0.3, 0.2, 0.1, 0.1, 0.0],
    }
)


def events(**options):
    return [(*row[:4], round(row[4], 3)) for row in fastbird.detect(SCORES, **options).events.rows()]


def test_neighbours_merge_within_a_file_and_a_species():
    owls = [("x/a.wav", 0, 10, "owl", 0.9), ("x/a.wav", 15, 20, "owl", 0.7), ("y/a.wav", 0, 5, "owl", 0.8)]
    assert events() == events(threshold=0.2, species=["OWL"]) == owls
    assert len(events(merge=False)) == 4 and len(events(threshold=0.7, merge=False)) == 3
    Path("t.csv").write_text("Label;Threshold\nowl;\nwren;0,2\n")
    assert events(threshold="t.csv") == [("x/a.wav", 5, 15, "wren", 0.3)]


def test_the_combined_raven_table_runs_on_across_files_without_detections():
    for name, seconds in (("a", 10.4), ("b", 7.3), ("c", 12)):
        samples = np.zeros(round(seconds * RATE))
        samples[6 * RATE] = 0.9 * (name == "c")
        write_audio(f"audio/{name}.wav", samples)
    fastbird.predict("audio", Peak(), out="scores.csv")
    assert main(["detect", "scores.csv", "--format", "raven", "--combined"]) == 0
    (row,) = pl.read_csv("detections/combined.Table.1.selections.txt", separator="\t").to_dicts()
    assert (row["Begin Time (s)"], row["End Time (s)"], row["File Offset (s)"]) == (22.7, 27.7, 5)
    assert Path(row["Begin Path"]).samefile("audio/c.wav")
    found = fastbird.evaluate("scores.csv", "detections", gaps="absent")
    assert (found.rows, found.by_class["positives"][0], found.metrics["roc_auc"]) == (8, 1, 1)


@pytest.mark.parametrize(
    ("form", "ending"),
    [("raven", ".Table.1.selections.txt"), ("audacity", ".txt"), ("birdnet", ".BirdNET.results.csv")],
)
def test_each_form_mirrors_the_tree_and_reads_back_as_labels(form, ending):
    Path("taxonomy.csv").write_text("label,common_name,scientific_name\nowl,Tawny Owl,Strix aluco\n")
    fastbird.detect(SCORES, format=form, out="out", taxonomy="taxonomy.csv")
    assert results_in("out") == [name + ending for name in ("x/a", "y/a", "y/quiet")]
    found = fastbird.evaluate(SCORES, "out", taxonomy="taxonomy.csv")
    assert (found.rows, found.by_class["positives"].to_list(), found.metrics["row_f1"]) == (6, [4, 0], 1)


def test_a_second_result_replaces_the_first_but_never_what_was_edited():
    fastbird.detect(SCORES, format="raven", out="out")
    edited = Path("out/x/a.Table.1.selections.txt")
    edited.write_text("checked by ear")
    with pytest.raises(FastbirdError, match="edited since"):
        fastbird.detect(SCORES, format="raven", out="out")
    fastbird.detect(SCORES, out="out")
    assert results_in("out") == ["detections.csv", "x/a.Table.1.selections.txt"]
    assert edited.read_text() == "checked by ear"


def test_hostile_names_stay_text_and_stay_inside():
    write_audio("audio/a.wav", tone(5))
    labels = ["../x", "=1+1", "<script>alert(1)</script>", "tab\there"]
    scores = pl.DataFrame({"file": ["../../a.wav"], "start": 0.0, "end": 5.0} | dict.fromkeys(labels, 0.9))
    fastbird.detect(scores, format="raven", out="deep/er/out", clips="deep/er/clips", audio="audio")
    written = [name for name in results_in("deep") if "/." not in name]
    assert len(written) == 6 and all(name.startswith(("er/out/", "er/clips/")) for name in written)
    raven = Path("deep", written[-1]).read_text()
    assert "\t'=1+1" in raven and {line.count("\t") for line in raven.splitlines()} == {13}
    truth = pl.DataFrame({"file": ["a.wav"], "start": 0, "end": 1, "label": labels[2]})
    fastbird.evaluate(scores, truth, report="r.html", thresholds="t.csv")
    assert "<script>alert" not in Path("r.html").read_text() and "&lt;script&gt;alert" in Path("r.html").read_text()
    assert "\n'=1+1," in Path("t.csv").read_text()


def test_review_clips_spread_over_the_scores_and_come_back_as_training_data():
    levels = np.array([0.5] * 12 + [0.625, 0.75, 0.875, 0.125])
    write_audio("audio/night.wav", np.concatenate([tone(5, level=level) for level in levels]), subtype="FLOAT")
    fastbird.predict("audio", Peak(), out="scores.parquet")
    assert fastbird.detect("scores.parquet", threshold=0.4, clips="clips", clips_per_species=4).clips == 4
    paths = sorted(Path("clips/peak").iterdir())
    assert [path.name[:5] for path in paths] == ["0.500", "0.625", "0.750", "0.875"]
    assert paths[-1].name == "0.875_4_night_70.0s_75.0s.wav"
    samples, rate = soundfile.read(paths[-1])
    assert len(samples) == 5 * rate and np.abs(samples[999:-999]).max() == pytest.approx(0.875, abs=0.01)
    for path, verdict in zip(paths, ("Negative", "Positive", "Positive"), strict=False):
        (path.parent / verdict).mkdir(exist_ok=True)
        path.rename(path.parent / verdict / path.name)
    data = fastbird.shard("clips")
    assert data.index.sort("file")["primary", "absent"].rows() == [(None, ["peak"]), ("peak", []), ("peak", [])]
    assert list(data.manifest.left_out.values()) == ["not reviewed yet"] and data.index["group"].n_unique() == 1


def test_thresholds_reach_the_precision_and_detect_applies_them():
    truth = pl.DataFrame(
        [("x/a.wav", 1, 7, "owl"), ("y/a.wav", 1, 2, "owl"), ("y/a.wav", 1, 2, "wren")],
        ["file", "start", "end", "label"],
        orient="row",
    )
    strict = fastbird.evaluate(SCORES, truth, precision=0.9).thresholds
    assert strict.row(0)[1:] == pytest.approx((0.8, 1, 2 / 3, 2, 3)) and strict.row(1)[1] is None
    fastbird.evaluate(SCORES, truth, precision=0.75, thresholds="t.csv")
    assert Path("t.csv").read_text().splitlines()[1] == "owl,0.6,0.75,1.0,4,3"
    assert len(events(threshold="t.csv", merge=False)) == 4


def test_a_nan_score_is_never_a_detection():
    SCORES.with_columns(owl=float("nan")).write_csv("s.csv")
    with pytest.raises(FastbirdError, match="owl are not all probabilities"):
        fastbird.detect("s.csv")


@pytest.mark.parametrize("out", ["s.csv", "s.parquet"])
def test_clips_find_audio_whose_accents_were_written_by_macos(out):
    write_audio("fore\u0302t/ e\u0301te\u0301.wav", tone(1))
    fastbird.predict("fore\u0302t", Peak(), out=out)
    assert fastbird.detect(out, threshold=0.1, clips="clips").clips == 1


def test_two_results_cannot_share_a_name():
    with pytest.raises(FastbirdError, match="different folders"):
        fastbird.detect(SCORES, out="a", clips="./a")
    with pytest.raises(FastbirdError, match="is in use"):
        fastbird.evaluate(SCORES, "labels.csv", report="a", thresholds="a")


@pytest.mark.parametrize("name", ["*", "^a$"])
def test_a_class_named_like_a_pattern_is_refused(name):
    Path("s.csv").write_text(f"file,start,end,{name}\na.wav,0,5,0.9\n")
    write_audio(f"audio/{name}/a.wav", tone(1))
    for command, path in ((fastbird.detect, "s.csv"), (fastbird.shard, "audio")):
        with pytest.raises(FastbirdError, match="cannot be named"):
            command(path)
