from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbird
from fastbird.labels.knowledge import ABSENT, PRESENT, SPANS, UNKNOWN, Knowledge, Known, label_columns
from fastbird.labels.reading import read_labels
from fastbird.labels.taxonomy import Names

CLASSES = ["owl", "wren", "tit"]
STARTS = np.arange(0.0, 30, 5)


@st.composite
def spans(draw):
    start = draw(st.integers(0, 28))
    verdict = draw(st.sampled_from([PRESENT, ABSENT, UNKNOWN]))
    label = draw(st.sampled_from(CLASSES if verdict == PRESENT else [*CLASSES, None]))
    complete = (verdict == PRESENT and draw(st.booleans())) or (verdict == ABSENT and label is None)
    end = draw(st.integers(start + 1, 30))
    return {"start": start, "end": end, "label": label, "verdict": verdict, "complete": complete}


def second_by_second(rows, label, start, gaps_are_absent):
    """The verdict on a window, or None where it was checked only in part."""

    def seconds(wanted):
        covered = {second for row in rows if wanted(row) for second in range(row["start"], row["end"])}
        return len(covered & set(range(start, start + 5)))

    if seconds(lambda row: row["verdict"] == PRESENT and row["label"] == label):
        return PRESENT
    checked_for_it = seconds(lambda row: row["verdict"] == ABSENT and row["label"] == label)
    if checked_for_it > 2:
        return ABSENT if checked_for_it == 5 else None
    if seconds(lambda row: row["verdict"] == UNKNOWN and row["label"] in (label, None)):
        return UNKNOWN
    checked = 5 if gaps_are_absent else seconds(lambda row: row["complete"])
    return {5: ABSENT, 4: None, 3: None}.get(checked, UNKNOWN)


@given(st.lists(spans(), max_size=6), st.booleans())
def test_a_class_is_absent_only_where_someone_listened_for_it(rows, gaps_are_absent):
    present, known = Knowledge(pl.DataFrame(rows, SPANS), CLASSES).of(STARTS, STARTS + 5, gaps_are_absent)
    found = np.where(present, PRESENT, np.where(known, ABSENT, UNKNOWN))
    for (window, number), verdict in np.ndenumerate(found):
        expected = second_by_second(rows, CLASSES[number], int(STARTS[window]), gaps_are_absent)
        assert verdict == expected or (expected is None and verdict != PRESENT)


verdict_rows = st.lists(st.sampled_from([PRESENT, ABSENT, UNKNOWN]), min_size=3, max_size=3)


@given(st.lists(verdict_rows, min_size=6, max_size=6))
def test_any_verdicts_survive_being_written_as_a_table(verdicts):
    truth = Known(np.array(verdicts) == PRESENT, np.array(verdicts) != UNKNOWN)
    table = pl.DataFrame({"file": "a.wav", "start": STARTS, "end": STARTS + 5}).hstack(label_columns(truth, CLASSES))
    table.write_csv("t.csv")
    labels = read_labels(Path("t.csv"), Names({}))
    again = Knowledge(labels.spans, CLASSES).of(STARTS, STARTS + 5, labels.gaps == "absent")
    np.testing.assert_array_equal(again, truth)


@pytest.mark.parametrize(
    ("table", "positives"),
    [
        ("file,label\na.wav,owl;wren\nb.wav,wren\nc.wav,nocall\n", [1, 2]),
        ("file,label\na.wav,owl\na.wav,wren\nb.wav,wren\nc.wav,nocall\n", [1, 2]),
        ("file,owl,wren\na.wav,1,1\nb.wav,0,1\nc.wav,0,0\n", [1, 2]),
        ("file,label,secondary_labels\na.wav,owl,['wren']\nb.wav,wren,[]\nc.wav,nocall,[]\n", [1, 1]),
    ],
)
def test_a_second_species_is_no_false_alarm(table, positives):
    files = ["a.wav", "b.wav", "c.wav"]
    scores = pl.DataFrame({"file": files, "start": 0.0, "end": 5.0, "owl": [0.9, 0.1, 0.1], "wren": [0.9, 0.8, 0.1]})
    Path("t.csv").write_text(table)
    found = fastbird.evaluate(scores, "t.csv")
    assert found.metrics["roc_auc"] == 1 and found.by_class["positives"].to_list() == positives
