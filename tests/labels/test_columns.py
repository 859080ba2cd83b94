import logging
from pathlib import Path

import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.labels.reading import read_labels
from fastbird.labels.taxonomy import Names, Taxon, read_taxonomy
from tests.helpers import tone, write_audio

NAMES = Names({"owl": Taxon(scientific="Strix aluco", common="Tawny Owl"), "wren": Taxon(common="Wren")})
RAVEN = "Selection,View,Begin Time (s),End Time (s),"
FIRST = "1,Spectrogram 1,0,3,"
SECOND = "2,Spectrogram 1,3,6,"


def verdicts_of(table, names=NAMES, column=None):
    Path("a.csv").write_text(table)
    spans = read_labels(Path("a.csv"), names, column).spans
    return sorted(spans["start", "label", "verdict"].rows(), key=str)


@pytest.mark.parametrize(
    ("columns", "first", "second", "expected"),
    [
        ("Species,Confidence,Annotation", "owl,0.9,wren", "owl,0.8,owl", "0 owl absent,0 wren present,3 owl present"),
        ("Species Code,Confidence,Annotation", "owl,0.9,noise", "owl,0.8,", "0 owl absent,3 owl unknown"),
        ("Common Name,Confidence,Valid", "Tawny Owl,0.9,1", "Wren,0.8,0", "0 owl present,3 wren absent"),
        ("Species,correct", "owl,TRUE", "wren,", "0 owl present,3 wren unknown"),
        ("Species,Annotation", "owl,yes", "wren,no", "0 owl present,3 wren absent"),
        ("Species,Confidence,Correct?", "owl,0.9,yes", "wren,0.8,no", "0 owl present,3 wren absent"),
        ("Species,Confidence,is_valid", "owl,0.9,1", "wren,0.8,0", "0 owl present,3 wren absent"),
        ("Species,present", "owl,1", "wren,0", "0 owl present,3 wren absent"),
        ("Species,Confidence,Valid", "owl,0.9,", "wren,0.8,", "0 owl unknown,3 wren unknown"),
        ("Species,validation", "owl,0", "wren,1", "0 owl present,3 wren present"),
        ("Species,verified", "owl,JS", "wren,", "0 owl present,3 wren present"),
        ("Species,Annotation", "owl,", "wren,no", "0 owl present,3 wren absent"),
        ("Species,Confidence,Annotation", "owl,sure,song", "wren,sure,?", "0 owl present,3 wren present"),
        ("AUTO ID,MANUAL ID", "Noise,Noise", ',"owl,wren"', "0 None absent,3 owl present,3 wren present"),
        ("Species,label", "owl,1", "wren,0", "0 owl present,3 wren absent"),
        ("Score,Who", "0.9,owl", "0.2,wren", "0 owl present,3 wren present"),
        ("Species", "Blue\xa0Tit", "Blue Tit", "0 Blue Tit present,3 Blue Tit present"),
        ("Species", "owl?", "", "0 owl unknown,3 None unknown"),
    ],
)  # fmt: skip
def test_a_reviewer_overrules_the_detector(columns, first, second, expected):
    found = verdicts_of(f"{RAVEN}{columns}\n{FIRST}{first}\n{SECOND}{second}\n")
    assert ",".join(f"{start:g} {label} {verdict}" for start, label, verdict in found) == expected


@pytest.mark.parametrize(
    ("columns", "cells", "message"),
    [
        ("Species,Common Name", "owl,Wren", "Common Name must agree with Species"),
        ("Species,Valid,correct", "owl,1,0", "correct must agree with Valid"),
        ("Species,Confidence,Valid", "owl,0.9,later", "Valid must be yes, no"),
        ("Species,Confidence,Reviewed", "owl,0.9,no", "Reviewed may or may not reject"),
        ("Species,Confidence,Annotation", f"owl,0.9,y\n{SECOND}owl,0.9,faint", "Annotation may be a note"),
        ("Species,Confidence,Annotation", f"owl,0.9,owl\n{SECOND}owl,0.9,0.5", "Annotation may be a note"),
        ("label", f"owl\n{SECOND}TRUE", "line 3: label holds scores or flags"),
        ("label", "0.93", "holds scores or flags"),
        ("Annotation", "TRUE", "holds scores or flags"),
        ("Score", "0.93", "--label-column"),
        ("Offset", "12", "--label-column"),
    ],
)
def test_columns_that_disagree_or_hold_no_species_are_refused_by_name(columns, cells, message):
    with pytest.raises(FastbirdError, match=message):
        verdicts_of(f"{RAVEN}{columns}\n{FIRST}{cells}\n")


def test_the_named_column_settles_a_disagreement():
    table = f"{RAVEN}Species,Common Name\n{FIRST}owl,Wren\n"
    assert verdicts_of(table, column="common name") == [(0, "wren", "present")]


@pytest.mark.parametrize(
    "table",
    [
        "INDIR,FOLDER,IN FILE,OFFSET,DURATION,TOP1MATCH*,MANUAL ID\nE:,,a.wav,0,3,owl,owl\nE:,,a.wav,3,3,wren,Noise\n",
        "file,start_time,end_time,owl,wren\na.wav,0,3,1,\na.wav,3,6,,0\n",
        "file,start_time,end_time,owl,wren,Notes\na.wav,0,3,1.0,,faint\na.wav,3,6,,0.0,\n",
    ],
    ids=["Kaleidoscope", "OpenSoundscape", "with notes"],
)  # fmt: skip
def test_other_programs_tables(table):
    assert [row for row in verdicts_of(table) if row[2] != "unknown"] == [(0, "owl", "present"), (3, "wren", "absent")]


def test_xeno_cantos_own_columns_and_a_taxonomy_in_any_case(caplog):
    for number in (1, 2):
        write_audio(f"audio/XC{number}.wav", tone(30 * number, 500 * number))
    write_audio("audio/stray.wav", tone(1))
    Path("eBird_taxonomy_v2024.csv").write_text(
        "SCIENTIFIC_NAME,COMMON_NAME,SPECIES_CODE,ORDER,FAMILY_SCI_NAME\nStrix aluco,Tawny Owl,tawowl1,O,Strigidae\n"
    )
    assert read_taxonomy(Path("eBird_taxonomy_v2024.csv"))["tawowl1"].family == "Strigidae"
    Path("xc.csv").write_text(
        "id,gen,sp,en,rec,file,file-name,q\n1,Strix,aluco,Tawny Owl,Ann,https://example.org/1,XC1-owl.mp3,A\n"
        "2,Asio,otus,Long-eared Owl,Bo,https://example.org/2,an owl.mp3,C\n"
    )
    with caplog.at_level(logging.INFO, "fastbird"):
        data = fastbird.shard("audio", metadata="xc.csv", workers=1)
    assert data.index.sort("file")["primary", "author", "rating"].rows() == [
        ("tawowl1", "Ann", 5),
        ("Asio otus", "Bo", 3),
    ]
    assert data.summary()["by_class"] == {
        "Asio otus": {"recordings": 1, "minutes": 1.0},
        "tawowl1": {"recordings": 1, "minutes": 0.5},
    }
    assert "Labels from xc.csv, column" in caplog.text
    assert sum("stray.wav" in line for line in caplog.messages) == 1
