"""Finished work stays, and the ledger tells the truth about every file."""

import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile

import fastbird
from fastbird import FastbirdError
from tests.helpers import RATE, Peak, folder_bytes, tone, write_audio


class Counting(Peak):
    windows = 0

    def outputs(self, windows):
        self.windows += len(windows)
        return super().outputs(windows)


@pytest.fixture
def season():
    for site, level in (("a", 0.75), ("b", 0.625)):
        write_audio(f"season/{site}/{site}.wav", np.full(5 * RATE, level))
    return fastbird.predict("season", Peak(), out="s.csv").scores


def test_adding_files_scores_only_those(season):
    write_audio("season/a/new.wav", np.full(5 * RATE, 0.25))
    scorer = Counting()
    assert fastbird.predict("season", scorer, out="s.csv").scores["peak"].to_list() == [0.75, 0.25, 0.625]
    assert scorer.windows == 1


@pytest.mark.parametrize(
    "mishap",
    [
        lambda: shutil.rmtree("season/b"),
        lambda: (shutil.rmtree("season/b"), Path("season/b").symlink_to("/no/such/drive")),
        lambda: Path("season/b/b.wav").write_bytes(b""),
        lambda: os.truncate("season/b/b.wav", RATE),
    ],
    ids=["unmounted", "dangling", "emptied", "cut short"],
)
def test_good_scores_outlast_their_audio(season, mishap):
    mishap()
    again = fastbird.predict("season", Peak(), out="s.csv")
    assert again.scores.equals(season)
    assert "scored earlier" in again.files.filter(file="b/b.wav")["problem"].item()


def test_scores_that_a_new_result_would_lose_are_set_aside(season):
    fastbird.predict("season/a", Peak(), out="s.csv")
    assert pl.read_csv("s.earlier-1.csv")["peak"].to_list() == season["peak"].to_list()


def test_every_file_is_in_the_ledger_once(monkeypatch):
    good = write_audio("cards/a/good.wav", tone(1))
    Path("cards/link.wav").symlink_to(good.absolute())
    Path("cards/again").symlink_to("a")
    Path("cards/a/up").symlink_to(Path.cwd())
    Path("cards/drive").symlink_to("/no/such/drive")
    Path("cards/locked").mkdir()
    shutil.copy(good, "cards/data")
    write_audio("beside/other.wav", tone(1))
    for name in ("voice.wma", "notes.txt"):
        Path("cards", name).write_text("something")
    usual = os.scandir

    def scandir(folder):  # permissions do not stop root
        if Path(folder).name == "locked":
            raise PermissionError(13, "Permission denied")
        return usual(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    assert fastbird.predict("cards", Peak(), out="s.csv").files["file", "status"].rows() == [
        ("a/good.wav", "analysed"),
        ("data", "skipped"),
        ("drive", "skipped"),
        ("locked", "skipped"),
        ("notes.txt", "ignored"),
        ("voice.wma", "skipped"),
    ]


@pytest.mark.parametrize("format", ["raven", "csv"])
def test_detect_on_a_second_site_leaves_the_first_sites_results(season, format):
    for site in "ab":
        fastbird.predict(f"season/{site}", Peak(), out=f"{site}.csv")
    fastbird.detect("a.csv", out="found", clips="clips", format=format)
    first = {folder: folder_bytes(folder) for folder in ("found", "clips/peak")}
    if format == "csv":  # both would be detections.csv
        with pytest.raises(FastbirdError, match="other recordings"):
            fastbird.detect("b.csv", out="found", clips="clips")
    else:
        fastbird.detect("b.csv", out="found", clips="clips", format=format)
        assert (
            len(folder_bytes("found")) == len(folder_bytes("clips/peak")) == pl.read_csv("clips/index.csv").height == 2
        )
    assert all(files and files.items() <= folder_bytes(folder).items() for folder, files in first.items())


def test_detect_and_evaluate_carry_the_ledgers_shortfalls_on(season):
    Path("season/empty.wav").touch()
    os.truncate(write_audio("season/cut.wav", tone(5)), RATE)
    fastbird.predict("season", Peak(), out="s.csv")
    truth = pl.DataFrame({"file": ["a/a.wav", "b/b.wav"], "label": ["peak", "nocall"]})
    for result in (fastbird.detect("s.csv", out="found"), fastbird.evaluate("s.csv", truth)):
        assert (result.partial, result.skipped) == (["cut.wav"], ["empty.wav"])
    assert pl.read_csv("found/s.not-analysed.csv")["file"].to_list() == ["cut.wav", "empty.wav"]


def test_clips_are_of_the_channel_and_the_audio_that_were_scored():
    write_audio("audio/a.wav", np.stack([tone(5, level=0.1), tone(5, level=0.8)], axis=1))
    fastbird.predict("audio", Peak(), out="s.csv", channel=2)
    fastbird.detect("s.csv", clips="clips")
    (clip,) = Path("clips").rglob("*.wav")
    assert soundfile.read(clip)[0][RATE:-RATE].max() == pytest.approx(0.8, abs=0.01)
    write_audio("audio/a.wav", np.stack([tone(5, 300)] * 2, axis=1))
    with pytest.raises(FastbirdError, match="has changed since"):
        fastbird.detect("s.csv", clips="again")


def test_a_second_card_at_the_same_path_replaces_nothing():
    write_audio("card/0500.wav", np.full(5 * RATE, 0.75))
    fastbird.predict("card", Peak(), out="s.csv")
    fastbird.detect("s.csv", out="found")
    write_audio("card/0500.wav", np.full(5 * RATE, 0.625))
    fastbird.predict("card", Peak(), out="s.csv")
    assert [pl.read_csv(name)["peak"].item() for name in ("s.earlier-1.csv", "s.csv")] == [0.75, 0.625]
    with pytest.raises(FastbirdError, match="other recordings"):
        fastbird.detect("s.csv", out="found")


def test_results_with_no_record_of_their_recordings_are_set_aside(season):
    fastbird.detect("s.csv", out="found")
    detections = Path("found/detections.csv").read_bytes()
    for record in (".found.fastbird-results", ".s.csv.fastbird-scores"):
        Path(record).unlink()
    os.truncate("season/b/b.wav", RATE)
    fastbird.predict("season", Peak(), out="s.csv")
    fastbird.detect("s.csv", out="found")
    assert pl.read_csv("s.earlier-1.csv")["end"].to_list() == [5, 5]
    assert Path("found/detections.earlier-1.csv").read_bytes() == detections
