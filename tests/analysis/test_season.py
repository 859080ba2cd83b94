"""Times, sites, parts and effort."""

import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.cli import main
from fastbird.files import scores as score_files
from fastbird.labels.sites import sites_of
from tests.helpers import RATE, Peak, folder_bytes, tone, write_audio


def write(name, seconds=20, calls=(), level=0.9):
    samples = tone(seconds, level=0.01)
    samples[[round(at * RATE) for at in calls]] = level
    return write_audio(f"season/{name}", samples)


def table(*files):
    """Files of (name, seconds, the starts of the windows with an owl)."""
    rows = [(name, at, at + 5, 0.9 * (at in calls)) for name, seconds, calls in files for at in range(0, seconds, 5)]
    return pl.DataFrame(rows, ["file", "start", "end", "owl"], orient="row")


def test_no_zone_is_guessed_and_one_can_be_given_later(caplog):
    for name in ("a/20241027_003000.wav", "a/20241027_013000.wav", "b/20241027T003000-0400.wav", "b/x.wav"):
        write(name, calls=[12])
    result = fastbird.predict("season", Peak(), out="s.csv")
    assert result.files["datetime"].to_list() == [None, None, "2024-10-27T00:30:00-04:00", None]
    assert result.summary()["unknown_times"] == 3 and "--timezone" in caplog.text
    shutil.rmtree("season")
    found = fastbird.detect("s.csv", timezone="Europe/London")
    assert found.unknown_times == 2 and found.events["site", "datetime"].rows() == [
        ("a", "2024-10-27T00:30:10+01:00"),
        ("a", None),  # that time came twice
        ("b", "2024-10-27T04:30:10+00:00"),
        ("b", None),
    ]
    with pytest.raises(FastbirdError, match="--timezone must be"):
        fastbird.detect("s.csv", timezone="Europe/Londres")


def test_a_clock_that_ignores_summer_time_gives_local_hours():
    write("a/20240701_050000.wav", calls=[1])
    fastbird.predict("season", Peak(), out="s.parquet", timezone="UTC-5")
    assert fastbird.summarize("s.parquet").activity["hour"].to_list() == [5]
    assert fastbird.summarize("s.parquet", timezone="America/New_York").activity["hour"].to_list() == [6]


def test_sites():
    files = pl.Series(["2024/north/S4A1_x.wav", "2024/south/S4A2_x.wav", "loose.wav"])
    Path("sites.csv").write_text("Recorder;Site;Plot\ns4a1;007;=a\nloose.wav;7;b\n")
    Path("folders.csv").write_text("folder,site\n2024\\south\\,S\nnorth,N\n")
    for rule, expected in {
        None: ["2024", "2024", "root"],
        "folder:2": ["north", "south", None],
        r"name:^S4A(\d)": ["1", "2", None],
        r"path:\w+th": ["north", "south", None],
        "sites.csv": ["007", None, "7"],
        "sites.csv:plot": ["=a", None, "b"],
        "folders.csv": ["N", "S", None],
    }.items():
        assert sites_of(files, rule, "root").to_list() == expected
    Path("twice.csv").write_text("recorder,site\nS4A1,a\nS4A1,b\n")
    for rule, message in {"twice.csv": "two sites", "name:zzz": "none of the files", "fodler": "must be"}.items():
        with pytest.raises(FastbirdError, match=message):
            sites_of(files, rule)


def test_effort_is_split_at_the_hour_and_the_repeated_hour_counts_twice():
    scores = table(("a/20241026T223000Z.wav", 4 * 3600, {1795, 1800, 5400}), ("b/20241028T120000Z.wav", 10, ()))
    result = fastbird.summarize(scores, timezone="Europe/London")
    rows = result.activity.filter(site="a")["hour", "hours_analysed", "detections", "windows"].rows()
    assert rows == [(23, 0.5, 1, 1), (0, 1, 0, 1), (1, 2, 1, 1), (2, 0.5, 0, 0)]
    assert result.history("owl").select("site", "^y.*$").rows() == [("a", 1, 1, None), ("b", None, None, 0)]
    in_nepal = fastbird.summarize(scores, timezone="Asia/Kathmandu", last_day="2024-10-27")
    assert in_nepal.effort["hours_analysed"].to_list() == [0.75, 1, 1, 1, 0.25]
    assert in_nepal.history("owl").rows() == [("a", 1, 4), ("b", None, None)]
    with pytest.raises(FastbirdError, match="no time in its name"):
        fastbird.summarize(table(("a/x.wav", 5, ())))


def test_overlapping_rows_damage_and_copies_add_no_effort():
    write("a/20240501_050000.wav", 60, calls=[7])
    shutil.copytree("season/a", "season/a/again")
    cut = write("b/20240501_050000.wav", 60)
    cut.write_bytes(cut.read_bytes()[: 44 + 2 * RATE * 30])
    damaged = write_audio("season/c/20240501_050000.flac", np.random.default_rng(0).normal(0, 0.01, 60 * RATE))
    content = damaged.read_bytes()
    damaged.write_bytes(content[: len(content) // 3] + content[2 * len(content) // 3 :])
    Path("season/d").mkdir()
    Path("season/d/20240501_050000.wav").write_text("no audio")
    fastbird.predict("season", Peak(), out="s.csv", timezone="UTC", hop=2.5)
    result = fastbird.summarize("s.csv", out="summary")
    assert (result.effort["hours_analysed"] * 3600).to_list() == pytest.approx([60, 30, 42.5], abs=2.6)
    assert result.history("peak")["site", "y.1"].rows() == [("a", 1), ("b", 0), ("c", 0), ("d", None)]
    assert result.activity["detections"].sum() == 1 and result.not_counted["site"].to_list() == list("abcd")
    assert not re.search(r'(src|href)="(?!data:)', Path("summary/summary.html").read_text())


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_batches_give_what_the_whole_table_gives(suffix, monkeypatch):
    random = np.random.default_rng(0)
    files = [(f"s{at % 3}/2024050{at + 1}T055900Z.wav", 300, set(5 * random.choice(60, 20))) for at in range(7)]
    scores = table(*files).with_columns(wren=pl.Series(random.random(420), dtype=pl.Float32))
    score_files.write_parts([scores], Path(f"s{suffix}"), suffix)

    def results(folder):
        fastbird.summarize(f"s{suffix}", out=f"{folder}/summary")
        for form, combined in (("csv", False), ("raven", False), ("raven", True)):
            fastbird.detect(f"s{suffix}", format=form, combined=combined, out=f"{folder}/{form}{combined}")
        return folder_bytes(folder)

    whole = results("whole")
    monkeypatch.setattr(score_files, "_BYTES_READ_WHOLE", {suffix: 0})
    monkeypatch.setattr(score_files, "_CELLS_A_BATCH", 230)
    assert len(list(score_files.score_batches(Path(f"s{suffix}")))) > 5 and results("batches") == whole
    score_files.write_parts([scores.sort("start")], Path(f"s{suffix}"), suffix)
    with pytest.raises(FastbirdError, match="sorted by file"):
        fastbird.detect(f"s{suffix}")


@pytest.mark.parametrize(
    "variables",
    [
        lambda number: {"RANK": number, "WORLD_SIZE": 4},
        lambda number: {
            f"SLURM_ARRAY_TASK_{name}": at for name, at in {"ID": number + 1, "MIN": 1, "COUNT": 4}.items()
        },
    ],
    ids=["torchrun", "SLURM"],
)
def test_parts_make_the_whole(model, variables, monkeypatch):
    for number in range(3):  # so one part is empty
        write(f"site{number}/20240501_050000.wav", 10)
    fastbird.predict("season", model, out="whole.parquet", timezone="UTC")
    for number in range(4):
        if number:
            with pytest.raises(FastbirdError, match="lacks the parts"):
                fastbird.summarize("s.parquet")
        for name, value in variables(number).items():
            monkeypatch.setenv(name, str(value))
        assert main(["predict", "season", "--model", str(model.path), "--out", "s.parquet", "--timezone", "UTC"]) == 0
    whole = fastbird.detect("whole.parquet", threshold=0).events
    for parts in ("s.parquet", sorted(Path().glob("s.part*.parquet"))):
        assert fastbird.detect(parts, threshold=0).events.sort("file", maintain_order=True).equals(whole)
        assert fastbird.summarize(parts).activity.equals(fastbird.summarize("whole.parquet").activity)
    truth = pl.DataFrame({"file": whole["file"].unique(), "label": "riser"})
    assert fastbird.evaluate("s.parquet", truth).rows == 3
    with pytest.raises(FastbirdError, match="several tables"):
        fastbird.detect(["whole.parquet", "s.parquet"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_decoding_in_processes_gives_the_same_scores(monkeypatch):
    for number, seconds in enumerate((33, 4, 71, 12, 20)):
        write(f"{number}.wav", seconds, calls=[number], level=0.5 + number / 10)
    Path("season/broken.wav").write_text("no audio")
    expected = fastbird.predict("season", Peak())
    on_gpu = Peak()
    on_gpu.is_on_gpu = True
    on_gpu.batch_windows = 3
    monkeypatch.setattr("fastbird.host.cores", lambda: 3)
    found = fastbird.predict("season", on_gpu)
    assert found.scores.equals(expected.scores) and found.files.equals(expected.files)
    monkeypatch.setattr("fastbird.audio.reader.AudioFile.__iter__", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fastbird.predict("season", on_gpu)


def test_a_table_of_sites_is_read_by_its_kind_of_key():
    Path("sites.csv").write_text("recorder,site\n1,marsh\n2,Río\N{NO-BREAK SPACE}Abajo\n")
    assert sites_of(pl.Series(["1/2_x.wav", "2/1-x.wav"]), "sites.csv").to_list() == ["Río Abajo", "marsh"]
    Path("folders.csv").write_text("folder,site\nseason/a,marsh\nseason/unvisited,wood\n")
    write("a/20240501_050000.wav", calls=[1])
    fastbird.predict("season", Peak(), out="s.csv", timezone="UTC")
    assert fastbird.summarize("s.csv", site="folders.csv").history("peak")["site", "y.1"].rows() == [
        ("marsh", 1),
        ("wood", None),
    ]


def test_a_card_with_no_audio_has_a_row_of_nothing_analysed():
    write("a/20240501_050000.wav")
    for name in ("season/b/CONFIG.TXT", "season/notes/plan.txt"):
        Path(name).parent.mkdir()
        Path(name).write_text("text")
    fastbird.predict("season", Peak(), out="s.csv", timezone="UTC")
    assert fastbird.summarize("s.csv").history("peak")["site", "y.1"].rows() == [("a", 0), ("b", None)]


def test_a_file_that_moves_to_another_part_counts_at_its_new_site_alone():
    for day in range(1, 7):
        write(f"marsh/2024050{day}_050000.wav", calls=[day])
    for _ in range(2):
        for number in (1, 2, 3):
            fastbird.predict("season", Peak(), out="s.csv", timezone="UTC", part=f"{number}/3")
        counts = fastbird.summarize("s.csv").counts
        shutil.move(next(Path("season").iterdir()), "season/wood")
    assert counts.group_by("site").agg(pl.sum("detections")).rows() == [("wood", 6)]
    fastbird.predict("season", Peak(), out="s.csv", part="1/2")
    with pytest.raises(FastbirdError, match="in 2 parts and in 3"):
        fastbird.summarize("s.csv")


def test_a_skipped_file_never_stands_for_another_tables_file_of_its_name():
    write("a/20240501_050000.wav").write_bytes(b"broken")
    write("a/20240502_050000.wav")
    write("b/20240501_050000.wav", calls=[1])
    for site in "ab":
        fastbird.predict(f"season/{site}", Peak(), out=f"{site}.csv", timezone="UTC", site="folder")
    with pytest.raises(FastbirdError, match="lie in several tables"):
        fastbird.detect(["a.csv", "b.csv"])


def test_a_recording_in_two_formats_counts_once_and_doubts_are_named(caplog):
    for name in ("a/20240501_050000.wav", "a/20240501_050000.flac"):
        write(name, calls=[1])
    fastbird.predict("season", Peak(), out="s.csv", timezone="UTC")
    result = fastbird.summarize("s.csv")
    assert result.summary()["detections"] == 1 and result.summary()["hours"] == pytest.approx(20 / 3600)
    write("a/again/20240501_050000.wav", 10)
    fastbird.predict("season", Peak(), out="s.csv", timezone="UTC+1")
    fastbird.summarize("s.csv")
    fastbird.summarize(shutil.copy("s.csv", "alone.csv"), timezone="UTC")
    for warning in ("as from UTC to UTC+01:00", "share their site, time and name", "no ledger"):
        assert warning in caplog.text


def test_clocks_are_never_read_in_two_zones():
    for time in ("003000", "013000"):
        write(f"a/20241027_{time}.wav", calls=[1])
    fastbird.predict("season", Peak(), out="s.csv", timezone="Europe/London")
    assert fastbird.detect("s.csv", timezone="UTC").events["datetime"].to_list() == ["2024-10-26T23:30:00+00:00", None]
