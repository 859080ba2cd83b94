from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastbird import FastbirdError
from fastbird.labels.matching import FileMatcher

FILES = ["a/x.WAV", "b/x.WAV", "b/only.wav", "y.1.ogg", "y.2.ogg", "7019_COR_20190904.ogg", "owl/XC12.ogg"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("C:\\data\\b\\x.wav", "b/x.WAV"),
        ("E:\\Data\\only.wav", "b/only.wav"),
        ("E:\\Data\\x.wav", None),
        ("only", "b/only.wav"),
        ("a/only.wav", None),
        ("/mnt/a/only.wav", None),
        ("c/x.wav", None),
        ("y.1", "y.1.ogg"),
        ("somewhere/y.1.mp3", "y.1.ogg"),
        ("y.3", None),
        ("y.1_labels", "y.1.ogg"),
        ("7019_COR", "7019_COR_20190904.ogg"),
        ("XC12-Tawny Owl.mp3", "owl/XC12.ogg"),
    ],
)
def test_file_names_match_with_or_without_folders_and_extensions(written, meant):
    assert FileMatcher(FILES).match([written], "t.csv") == [meant]


def test_a_name_that_sites_share_needs_its_folder():
    assert FileMatcher(FILES).match(["x.wav"], "t.csv", ["b"]) == ["b/x.WAV"]
    with pytest.raises(FastbirdError, match="could be any of"):
        FileMatcher(FILES).match(["x.wav"], "t.csv")


def test_a_file_of_the_scored_site_is_not_taken_for_another_sites():
    matcher = FileMatcher({"x.wav": Path("/cards/siteA/x.wav")})
    assert matcher.match(["siteB/x.wav", "siteA/x.wav"], "t.csv") == [None, "x.wav"]


paths = st.sets(st.builds("site{}/{}.wav".format, st.sampled_from("ABCD"), st.sampled_from("xyz")), min_size=1)


@given(paths, paths)
def test_a_path_matches_itself_and_no_other(files, written):
    assert FileMatcher(files).match(written, "t.csv") == [path if path in files else None for path in written]


@pytest.mark.parametrize(
    "files", [["siteA/x.wav", "siteA/y.wav"], {name: Path("/siteA", name) for name in ("x.wav", "y.wav")}]
)
def test_another_machines_other_site_matches_nothing(files):
    written = ["E:\\Data\\siteB\\x.wav", "E:\\Data\\siteA\\y.wav"]
    assert FileMatcher(files).match(written, "t.csv") == [None, list(files)[1]]
