"""docs/field-work.md, on a generated season whose calls are known."""

import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import soundfile

import fastbird
from fastbird.cli.made_up_calls import recording, write_wav
from tests.helpers import ROOT, tone, write_audio
from tests.pages import run_page
from tests.recorders import with_chunk

LONDON = ZoneInfo("Europe/London")
SPECIES = ["hooter", "riser"]
FIRST = datetime(2024, 3, 29, 23, 30, tzinfo=UTC)  # summer time begins on the 31st, so later nights fall after midnight
SMALL = {"network.arch": "timm/test_resnet", "network.pretrained": "false", "network.frozen": 0, "frontend.n_mels": 32}


def write_season(random):
    """Four nights at three sites, each with another kind of recorder. Returns each call's species, site and time."""
    calls = []
    for site in ("heath", "marsh", "wood"):
        for night in range(4):
            start = FIRST + timedelta(days=night)
            heard = [(name, 5 * row + 1.5) for row in range(0, 12, 2) for name in SPECIES if random.random() < 0.45]
            heard = [call for call in heard if (site, call[0]) != ("wood", "hooter")]
            named = {
                "heath": f"{start:%Y%m%d_%H%M%S}.WAV",
                "marsh": f"S4A01_{start.astimezone(LONDON):%Y%m%d_%H%M%S}.wav",
                "wood": f"{night}.wav",
            }
            path = Path("season", site, f"card{night // 2}", named[site])
            write_wav(path, recording(heard, 60, random))
            if site == "heath":
                with_chunk(path, b"ICMT", f"Recorded at {start:%H:%M:%S %d/%m/%Y} (UTC) by AudioMoth")
            elif site == "wood":
                with_chunk(path, b"guan", f"GUANO|Version: 1.0\nTimestamp: {start.isoformat()}")
            if site == "marsh" and night >= 2:  # its recorder has died
                path.write_bytes(b"") if night == 2 else write_wav(path, np.zeros(32_000 * 60))
            else:
                calls += [(name, site, start + timedelta(seconds=at), path, at) for name, at in heard]
    return calls


def write_training_audio(random):
    for number in range(16):
        for name in (*SPECIES, "noise"):
            heard = [(name, random.uniform(0.2, 4))] if name in SPECIES else []
            write_wav(Path(f"train_audio/{name}/{number}.wav"), recording(heard, 5, random))
    for name, hz in (("high", 90_000), ("low", 45_000)):
        for number in range(5):
            write_audio(f"bats/{name}/{number}.wav", tone(0.3, hz + 100 * number, rate=384_000), 384_000)
    write_wav(Path("annotated/site/a.wav"), recording([("hooter", 1), ("riser", 7)], 15, random))
    Path("raven-tables").mkdir()
    Path("raven-tables/a.Table.1.selections.txt").write_text(
        "Begin Time (s)\tEnd Time (s)\tAnnotation\n1\t1.7\thooter\n7\t7.7\triser\n"
    )


def test_the_page_counts_the_known_calls():
    random = np.random.default_rng(0)
    write_training_audio(random)
    calls = write_season(random)
    Path("checked").mkdir()
    checked = [(path.relative_to("season").as_posix(), at, at + 0.7, name) for name, _, _, path, at in calls[:9]]
    pl.DataFrame(checked, ["file", "start", "end", "label"], orient="row").write_csv("checked/first.csv")
    windows = {(name, path.relative_to("season").as_posix(), at - 1.5) for name, _, _, path, at in calls}

    def shrink(arguments):
        epochs = 40 if "runs/mine" in arguments[-1:] else 1
        return [*arguments, f"--epochs={epochs}", *(f"--set={key}={value}" for key, value in SMALL.items())]

    def review(words):
        if "--clips" in words:  # this model is rarely wrong above 0.1, and a regression needs wrong clips too
            words[words.index("0.1")] = "0"
        if "--probability" in words:
            words[words.index("0.9")] = "0.5"  # a cautious threshold would give up the faintest calls
            for clip in pl.read_csv("review/index.csv").to_dicts():
                is_right = (clip["label"], clip["file"], clip["start"]) in windows
                (folder := Path("review", clip["label"], "Positive" if is_right else "Negative")).mkdir(exist_ok=True)
                shutil.move(Path("review", clip["clip"]), folder)

    run_page(ROOT / "docs" / "field-work.md", shrink, review)

    local = [(name, site, time.astimezone(LONDON)) for name, site, time, *_ in calls]
    known = Counter((name, site, f"{time:%F}", time.hour) for name, site, time in local)
    activity = pl.read_csv("summary/activity.csv")
    found = {
        tuple(row[:4]): row[4] for row in activity["species", "site", "date", "hour", "detections"].rows() if row[4]
    }
    assert found == known and {hour for *_, hour in known} == {23, 0}
    assert activity.height == 2 * 10 and np.allclose(activity["hours_analysed"], 1 / 60)
    # The nights fall on 29 and 30 March, and on 1 and 2 April.
    assert Path("summary/histories/hooter.csv").read_text().splitlines() == [
        "site,y.1,y.2,y.3,effort.1,effort.2,effort.3",
        "heath,1,1,1,0.0333333,0.0166667,0.0166667",
        "marsh,1,NA,NA,0.0333333,NA,NA",
        "wood,0,0,0,0.0333333,0.0166667,0.0166667",
    ]
    assert pl.read_csv("summary/not-counted.csv")["site"].to_list() == ["marsh", "marsh"]
    second = fastbird.Run("runs/second")
    assert second.classes == SPECIES and sum(entry.startswith("clip-of") for entry in second.learnt) > 5
    assert soundfile.info(next(Path("review").rglob("*.wav"))).duration == 5
    assert fastbird.Run("runs/bats").recipe.frontend.f_max == 120_000
