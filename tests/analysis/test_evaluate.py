from pathlib import Path

import polars as pl
import pytest

import fastbird
from fastbird import FastbirdError

SCORES = pl.DataFrame(
    {
        "file": ["site/1_COR_20190904.ogg"] * 4 + ["site/other.ogg"],
        "start": [0.0, 5, 10, 15, 0],
        "end": [5.0, 10, 15, 20, 5],
        "007": [0.1, 0.9, 0.2, 0.3, 0.8],
        "7": [0.1, 0.7, 0.6, 0.2, 0.9],
    }
)


def evaluate(text, scores=SCORES, **options):
    Path("labels.csv").write_text(text.replace("FILE", "1_COR_20190904.ogg"))
    return fastbird.evaluate(scores, "labels.csv", **options)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("file,start,end,label\nFILE,6,7,007\nFILE,9.5,15,7\n", 4),
        ("File;Start;End;Label\nFILE;6,5;6,5;007\nFILE;9,5;15;7\n", 4),
        ("row_id,birds\n1_COR_5,nocall\n1_COR_10,007 7\n1_COR_15,7\n1_COR_20,nocall\n", 4),
        ("filename,start,end,primary_label\n" + "FILE,00:00:05,00:00:10,007;7\nFILE,00:00:10,00:00:15,7\n" * 2, 2),
    ],
    ids=["calls", "decimal commas and a point", "2021", "2026"],
)
def test_timed_labels_mark_the_windows_that_they_overlap(text, rows, caplog):
    found = evaluate(text)
    assert (found.level, found.rows, found.by_class["positives"].to_list()) == ("window", rows, [1, 2])
    assert found.metrics["roc_auc"] == found.metrics["row_f1"] == 1
    assert "other.ogg" in caplog.text
    assert evaluate(text, gaps="absent").rows == 5


def test_a_metadata_table_scores_each_file_by_its_maximum_against_its_primary_label():
    found = evaluate("primary_label,secondary_labels,filename\n007,['7'],FILE\n7,[],site/other.ogg\n7,[],gone.ogg\n")
    assert (found.level, found.rows, found.by_class["positives"].to_list()) == ("file", 2, [1, 1])
    assert found.metrics["roc_auc"] == found.metrics["top1"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\nelse.ogg,7\n", "none of the scored files"),
        ("file,label\nFILE,Tawny Owl\n", "None of the labels"),
        ("file,start,end,label\nFILE,5:00,5:05,7\n", "line 2: start must be seconds or HH:MM:SS"),
        ("file,start,end,label\nFILE,9,3,7\n", "before the start"),
        ("file,start,label\nFILE,9,7\n", "needs a column named end"),
        ("file,start,end,label\nFILE,900,905,7\n", "No label"),
        ("file,label\na/site/other.ogg,7\nb/site/other.ogg,007\n", "could both mean"),
    ],
)
def test_labels_that_cannot_be_used_are_refused(text, message):
    with pytest.raises(FastbirdError, match=message):
        evaluate(text)


@pytest.mark.parametrize("value", [float("nan"), None, 1.5])
def test_scores_that_are_not_probabilities_are_refused(value):
    with pytest.raises(FastbirdError, match="not all probabilities"):
        evaluate("file,label\nFILE,7\n", SCORES.with_columns(pl.lit(value, pl.Float64).alias("7")))
