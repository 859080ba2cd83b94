import pytest

from fastbird import FastbirdError
from fastbird.labels.matching import FileMatcher


def test_file_names_match_with_or_without_folders_and_extensions():
    matcher = FileMatcher(["a/x.WAV", "b/x.WAV", "y.1.ogg", "y.2.ogg", "7019_COR_20190904.ogg"])
    assert matcher.find("C:\\data\\b\\x.wav") == matcher.find("x.wav", folder_hint="b") == "b/x.WAV"
    assert matcher.find("y.1") == matcher.find("somewhere/y.1.mp3") == "y.1.ogg"
    assert matcher.find("7019_COR") == "7019_COR_20190904.ogg"
    assert matcher.find("c/x.wav") is matcher.find("y.3") is None
    with pytest.raises(FastbirdError, match="could be any of"):
        matcher.find("x.wav")
