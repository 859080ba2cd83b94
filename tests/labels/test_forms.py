"""Timed labels and BirdNET's folders, on their way into `shard` and `evaluate`."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbird
from fastbird import FastbirdError
from fastbird.cli.made_up_calls import recording, write_wav
from fastbird.labels.reading import read_timed
from fastbird.labels.taxonomy import Names
from tests.helpers import RATE, job_of, tone, train, write_audio

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\t{}\n"
BOX = "1\t{} 1\t1\t6\t7\t500\t900\towl\n"
SCORES = pl.DataFrame(
    {"file": "a.b.wav", "start": [0.0, 5, 10, 15], "end": [5.0, 10, 15, 20], "owl": [0.1, 0.9, 0.2, 0.3]}
)


@pytest.mark.parametrize(
    ("name", "text", "positives"),
    [
        ("a.b.Table.1.selections.txt", RAVEN.format("Species") + BOX.format("Spectrogram"), 1),
        ("a.b.Table.1.selections.txt", RAVEN.format("Who") + BOX.format("Waveform") + BOX.format("Spectrogram"), 1),
        ("a.b.Table.1.selections.txt", RAVEN.format("Species\tNotes") + BOX.format("x") + "2\tx\t1\t11\t12\n", 1),
        ("a.b.Table.1.selections.txt", RAVEN.format("Species"), 0),
        ("a.b.txt", "6.0\t7.0\towl\n\\\t500.0\t900.0\n", 1),
        ("a.b.txt", "6,5\t6,5\towl\r\n", 1),
        ("a.b.txt", "", 0),
        ("a.b.txt", "6.0E+00\t7.0E+00\towl\n", 1),
        ("a.b.txt", RAVEN.format("Species\tConfidence") + BOX.format("x").replace("owl", "owl\tsure"), 1),
    ],
    ids=["Raven", "doubled views", "short rows", "header only", "Audacity", "a point", "empty", "exponents", "sure"],
)
def test_one_box_gives_exactly_one_positive_window(name, text, positives):
    Path(name).write_text(text)
    found = fastbird.evaluate(SCORES, name)
    unlabelled_boxes = text.count("\t11\t12\n")
    assert (found.rows, found.by_class["positives"].item()) == (4 - unlabelled_boxes, positives)
    assert read_timed(Path(name), Names({})).spans.height == positives + unlabelled_boxes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RAVEN.format("Who\tWhat") + BOX.format("x"), "--label-column"),
        (
            RAVEN.format("Begin File\tSpecies")
            + "1\tx\t1\t1\t2\t0\t9\ta.b.wav\towl\n2\tx\t1\t31\t32\t0\t9\tc.wav\towl\n",
            "File Offset",
        ),
    ],
)
def test_an_ambiguous_raven_table_names_its_remedy(text, message):
    Path("a.b.txt").write_text(text)
    with pytest.raises(FastbirdError, match=message):
        fastbird.evaluate(SCORES, "a.b.txt")


LABELS = st.text("abcé ,'7-", min_size=1).map(str.strip).filter(lambda text: text and text[0] not in "'-")


@given(
    st.lists(st.tuples(st.integers(0, 10**7), st.integers(0, 10**4), LABELS), min_size=1, unique=True), st.booleans()
)
def test_raven_and_audacity_agree(boxes, decimal_comma):
    rows = [(start / 100, (start + length) / 100, label) for start, length, label in boxes]
    lines = [f"{start}\t{end}".replace(".", "," if decimal_comma else ".") + f"\t{label}" for start, end, label in rows]
    for header in ([], ["Begin Time (s)\tEnd Time (s)\tAnnotation"]):
        Path("a.txt").write_text("\n".join(header + lines))
        assert read_timed(Path("a.txt"), Names({})).spans["start", "end", "label"].rows() == rows


def test_a_folder_of_tables_keeps_sites_apart_and_folds_follow_them(caplog):
    Path("taxonomy.csv").write_text("primary_label,common_name\nwren,Wren\nowl,Tawny Owl\n")
    for site in range(5):
        for hour in (5, 6):
            write_audio(f"cards/site{site}/0{hour}00.WAV", tone(12, 500 + 100 * site + hour))
            Path(f"cards/site{site}/0{hour}00.txt").write_text(f"{site}\t{site + 1}\ttawny owl\n")
    Path("cards/CONFIG.TXT").write_text("Gain: medium")
    write_audio("cards/site0/0700.WAV", tone(1))
    data = fastbird.shard("cards", labels="cards", group_by="folder")
    assert data.classes == ["wren", "owl"] and "CONFIG.TXT" in caplog.text
    assert data.spans.rows()[-1] == ("site4/0600.WAV", 4, 5, "owl") and list(data.manifest.left_out) == [
        "site0/0700.WAV"
    ]
    assert sorted(data.index.group_by("source", "fold").len()["fold"]) == [0, 1, 2, 3, 4]
    assert len(fastbird.shard("cards", labels="cards", gaps="absent", out="all")) == 11
    run = train(data, epochs=1)
    assert fastbird.evaluate(run.out_of_fold, run.path / "oof-labels.csv").by_class["positives"][1] >= 2


def test_folds_can_follow_any_column():
    for number in range(10):
        write_audio(f"audio/{number}.wav", tone(0.1, 500 + number))
    Path("audio.csv").write_text("file,label,Site\n" + "".join(f"{n}.wav,owl,s{n % 5}\n" for n in range(10)))
    assert fastbird.shard("audio", group_by="site").index.select("source", "fold").n_unique() == 5
    with pytest.raises(FastbirdError, match="needs a column named plot"):
        fastbird.shard("audio", group_by="plot", out="other")


def test_owl_not_owl_and_noise_train_one_output_that_scores_new_noise_and_silence_low():
    random = np.random.default_rng(0)
    for folder, species in (("owl", ["hooter"]), ("-owl", ["riser"]), ("Noise", [])):
        for number in range(10):
            write_wav(Path(f"clips/{folder}/{number}.wav"), recording([(name, 1) for name in species], 3, random))
    run = train(fastbird.shard("clips"), {"update.lr": 5e-3}, epochs=25, fold=None)
    assert run.classes == ["owl"]
    heard = [
        recording([("hooter", 1), ("hooter", 3)], 5, random),
        recording([], 5, random),
        random.normal(0, 0.1, 5 * RATE),
    ]
    owl, wind, hiss, silence = run.scorer().score(np.stack([*heard, np.zeros(5 * RATE)]))[:, 0]
    assert owl > 0.6 and max(wind, hiss) < 0.35 and silence == 0


def test_commas_join_labels_and_a_negative_speaks_only_for_its_class():
    for number, folder in enumerate(("owl,wren", "-owl", "owl", "background")):
        write_audio(f"clips/{folder}/a.wav", tone(3, 500 + number))
    job = job_of(fastbird.shard("clips"), {"batch_size": 4}, fold=None)
    crops = job.plan.crops(0)
    found, order = job.sources.targets()(crops), job.data.index["file"].gather(crops.recording).arg_sort()
    assert found.targets[order].tolist() == [[0, 0], [0, 0], [1, 1], [1, 0]]
    assert found.weights[order].tolist() == [[1, 0], [1, 1], [1, 1], [1, 1]]


def test_a_lone_negative_folder_and_a_lone_positive_one_get_a_clear_message():
    write_audio("clips/owl/a.wav", tone(1))
    with pytest.raises(FastbirdError, match="nothing to tell it from"):
        job_of(fastbird.shard("clips", out="lone"))
    write_audio("clips/-wren/a.wav", tone(1))
    with pytest.raises(FastbirdError, match="only negative examples of wren"):
        fastbird.shard("clips")


def test_metadata_labels_map_through_the_taxonomy_however_they_were_typed():
    for name in "abc":
        write_audio(f"audio/{name}.wav", tone(1))
    Path("taxonomy.csv").write_text("primary_label,common_name\nowl,Hume's Owl\nwren,Wren\n")
    rows = "a.wav,OWL,\nb.wav,Hume\u2019s\xa0Owl,WREN\nc.wav,wren,\n"
    Path("m.csv").write_text(f"file,label,secondary_labels\n{rows}", "utf-8")
    data = fastbird.shard("audio", metadata="m.csv")
    assert data.index.sort("file")["primary", "secondary"].rows() == [("owl", []), ("owl", ["wren"]), ("wren", [])]


def test_repeated_labels_and_classes_spelt_alike_are_reported(caplog):
    caplog.set_level("INFO", "fastbird")
    write_audio("audio/a.wav", tone(3))
    Path("l.csv").write_text("file,start,end,label\na,0,1,owl\na,0,1,owl\na,1,2,Owl\n")
    fastbird.shard("audio", labels="l.csv")
    assert "1 repeated labels" in caplog.text and "stay apart: Owl, owl" in caplog.text


def test_unlabelled_audio_has_no_column_to_group_by():
    write_audio("audio/a.wav", tone(1))
    with pytest.raises(FastbirdError, match="can only be folder"):
        fastbird.shard("audio", unlabelled=True, group_by="site")
