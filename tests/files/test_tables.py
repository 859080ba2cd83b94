import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastbird import FastbirdError
from fastbird.files.scores import read_scores, scores_frame, write_parts
from fastbird.files.tables import read_table, read_text
from fastbird.labels.metadata import read_metadata
from fastbird.labels.taxonomy import Names

ROWS = [
    ["primary_label", "secondary_labels", "filename", "author", "rating"],
    ["007", "['7', \"Adelaide's Warbler\"]", "007/a.ogg", "José Muñoz, Jr", "4.5"],
    ["7", "[]", "7/b.ogg", "", "0"],
]


EXPECTED = [
    ("007/a.ogg", ["007"], ["7", "Adelaide's Warbler"], "José Muñoz, Jr", 4.5, None),
    ("7/b.ogg", ["7"], [], None, 0, None),
]


def saved(rows=ROWS, encoding="utf-8", before="", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return (before + text.getvalue()).encode(encoding)


def table_of(content):
    Path("t [1].csv").write_bytes(content)
    return read_table(Path("t [1].csv"), ["filename", "primary_label", "file", "start", "end", "label"])


def rows_of(content):
    return read_metadata(table_of(content), Names({})).rows


VARIANTS = {
    "plain": saved(lineterminator="\n"),
    "bom": saved(encoding="utf-8-sig"),
    "windows": saved(encoding="cp1252"),
    "utf-16 tabs": saved(encoding="utf-16", delimiter="\t"),
    "old mac": saved(lineterminator="\r"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "semicolons": saved(delimiter=";").replace(b"4.5", b"4,5"),
    "a comma in a column's name": saved([[*ROWS[0], "notes, other"], *ROWS[1:]], delimiter=";"),
    "title": saved(before="Birds, May 2024\n\n"),
    "case and spaces": saved(
        [[f" {name.upper()} " for name in ROWS[0]], *[[f"{cell} " for cell in row] for row in ROWS[1:]]]
    ),
    "empty rows and columns": saved([[*row, ""] for row in (ROWS[0], [""] * 5, ROWS[1], [], ROWS[2])]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_reads_the_same_however_it_was_saved(name):
    assert rows_of(VARIANTS[name])["file", "present", "background", "author", "rating", "license"].rows() == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"filename,colour\na,b\n", "--label-column; it has: filename, colour"),
        (b"filename,label\na,owl\nb,\n", "line 3: label must not be empty"),
        (b"filename,label\na,owl,wren\n", "line 2 has more cells"),
        (b'filename,label\na,"owl\nb,wren\n', "quotes"),
        (b"filename,label,Label\na,b,c\n", "more than one column"),
    ],
)
def test_a_bad_table_gets_a_message_that_names_the_cause(content, message):
    with pytest.raises(FastbirdError, match=message):
        rows_of(content)


names = st.text("ab=+-@'\",; é1", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(names, st.lists(names, min_size=1, max_size=3, unique=True), st.sampled_from(["s.csv", "s.parquet"]))
def test_scores_come_back_as_written_and_no_cell_is_a_formula(file, classes, name):
    scores = scores_frame([(file, 0.0, 5.0)], np.full((1, len(classes)), 0.1234567), classes)
    write_parts([scores, scores], Path(name), Path(name).suffix)
    assert read_scores(Path(name)).equals(scores.vstack(scores))
    if name == "s.csv":
        cells = [cell for row in csv.reader(Path(name).read_text().splitlines()) for cell in row]
        assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


@given(st.text("1.\t\nДмиЖфзé€邻", max_size=40))
def test_valid_utf_8_is_never_taken_for_another_encoding(label):
    for text in (label, f"1.500000\t2.250000\tТоми Загезу\n7.000000\t7.000000\tmésange{label}"):  # noqa: RUF001
        Path("t.txt").write_bytes(text.encode())
        assert read_text(Path("t.txt")) == text


def test_a_comma_that_may_group_thousands_is_refused():
    for content in (b'start,end\n"1,200",5\n7,9\n', b"start\tend\n1,200\t5\n7.5\t9\n"):
        with pytest.raises(FastbirdError, match=r"line 2: start .* thousands"):
            table_of(content).numbers("start")
    for content in (b'start,end\n"1,200",5\n"7,0",9\n', b"start;end\n1,200;5\n7;9\n"):
        assert table_of(content).numbers("start").to_list() == [1.2, 7]


@pytest.mark.parametrize("name", ["bom", "windows", "old mac", "all quoted", "title"])
def test_scores_that_were_saved_again_keep_their_rows(name):
    options = {"bom": {"encoding": "utf-8-sig"}, "windows": {"encoding": "cp1252"}, "old mac": {"lineterminator": "\r"}}
    options |= {"all quoted": {"quoting": csv.QUOTE_ALL}, "title": {"before": "May\n"}}
    Path("s.csv").write_bytes(saved([["file", "start", "end", "owl"], ["é.wav", 0, 5, 0.5]], **options[name]))
    assert read_scores(Path("s.csv")).rows() == [("é.wav", 0, 5, 0.5)]


def test_a_label_cell_may_list_several():
    rows = rows_of(b"file,label,secondary_labels\na,owl; blue tit,wren\nb,x,\n")
    assert rows["present", "background"].rows() == [(["owl", "blue tit"], ["wren"]), (["x"], [])]
