import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fastbird
from fastbird import FastbirdError
from tests.helpers import ROOT, feed_of, folder_bytes, plan_of, tone, train, write_audio


def add(*files):
    """Each is a species, a number and a recordist."""
    for species, number, _ in files:
        write_audio(f"train_audio/{species}/{number}.wav", tone(1, 300 + 17 * number))
    is_new = not Path("train.csv").exists()
    with Path("train.csv").open("a") as table:
        table.write("filename,primary_label,author\n" * is_new)
        table.writelines(f"{species}/{number}.wav,{species},{author}\n" for species, number, author in files)


@pytest.fixture
def first():
    add(*((["owl", "wren"][number % 2], number, f"p{number}") for number in range(10)))
    return fastbird.shard("train_audio")


def test_new_recordings_join_without_moving_the_old(first):
    tar = first.tars[0].stat()
    add(("owl", 20, "p3"), *(("lark", number, f"p{number}") for number in range(21, 26)))
    grown = fastbird.shard("train_audio")
    assert grown.classes == ["lark", "owl", "wren"] and len(grown.tars) == 2 and grown.tars[0].stat() == tar
    assert grown.index[:10].drop("group").equals(first.index.drop("group"))
    folds = dict(grown.index["file", "fold"].rows())
    assert folds["owl/20.wav"] == folds["wren/3.wav"] and {folds[f"lark/{at}.wav"] for at in range(21, 26)} == {
        *range(5)
    }
    add(("wren", 30, "p30"))
    grown = fastbird.verify(fastbird.shard("train_audio"))
    crops = plan_of(grown, 32_000, len(grown)).crops(0)
    for file, samples in zip(
        grown.index["file"].gather(crops.recording), feed_of(grown).load(crops).inputs, strict=True
    ):
        np.testing.assert_allclose(samples, tone(1, 300 + 17 * int(Path(file).stem)), atol=1e-4)
    assert fastbird.verify(grown.as_of([first.fingerprint])).index.equals(first.index)


def test_runs_of_the_earlier_set_export_and_resume(first):
    finished = train(first, out="finished")
    assert train(first, out="begun", time_limit=1e-3) is None
    add(("lark", 20, "p20"))
    fastbird.shard("train_audio")
    assert fastbird.export("finished").classes == ["owl", "wren"]
    assert train(None, out="begun").weights_sha256 == finished.weights_sha256
    assert train(None, init=finished, epochs=1).classes == ["lark", "owl", "wren"]


def test_a_set_stays_whole_if_growing_is_stopped(first, monkeypatch):
    add(("owl", 20, "p20"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fastbird.shards.shard.ShardManifest.__init__", lambda *_, **__: 1 / 0)
        fastbird.shard("train_audio")
    assert fastbird.verify(first.path).fingerprint == first.fingerprint
    assert len(fastbird.verify(fastbird.shard("train_audio"))) == 11


@pytest.mark.parametrize("change", ["audio", "labels", "it has", "max-seconds"])
def test_a_set_only_gains(first, change):
    before = folder_bytes(first.path)
    add(("owl", 20, "p20"))
    if change == "audio":
        write_audio("train_audio/owl/0.wav", tone(1, 5000))
    elif change == "labels":
        Path("train.csv").write_text(Path("train.csv").read_text().replace("0.wav,owl", "0.wav,wren"))
    elif change == "it has":
        Path("train_audio/owl/0.wav").unlink()
    with pytest.raises(FastbirdError, match=f"options: [^.]*{change}"):
        fastbird.shard("train_audio", max_seconds=9 if change == "max-seconds" else None)
    assert folder_bytes(first.path) == before


def test_a_recording_that_ties_two_folds_together_leaks_into_neither(first, caplog):
    other = first.index.filter(pl.col("fold") != first.index.filter(author="p0")["fold"][0], primary="owl")["author"][0]
    add(("owl", 20, other))
    shutil.copy("train_audio/owl/0.wav", "train_audio/owl/20.wav")
    grown = fastbird.shard("train_audio").index
    assert set(grown.filter(pl.col("author").is_in(["p0", other]))["fold"]) == {-1}
    assert "2 earlier recordings now always train" in caplog.text


def test_timed_labels_grow_too():
    for count in (2, 3):
        write_audio(f"audio/{count}.wav", tone(3, 100 * count))
        write_audio("audio/1.wav", tone(3))
        Path("labels.csv").write_text(
            "file,start,end,label\n" + "".join(f"{at + 1}.wav,1,9,b{at}\n" for at in range(count))
        )
        data = fastbird.shard("audio", labels="labels.csv")
    assert data.spans["label"].to_list() == data.classes == ["b0", "b1", "b2"]


def test_a_set_of_format_1_grows():
    shutil.unpack_archive(ROOT / "tests" / "stored" / "shards-1.zip")
    stored = fastbird.ShardSet("focal")
    for at, file in enumerate(stored.index["file"]):
        write_audio(f"audio/{file}", np.concatenate(list(stored.audio(at))), 8000, subtype="FLOAT")
    write_audio("audio/owl/new.wav", tone(1, rate=8000), 8000)
    grown = fastbird.verify(fastbird.shard("audio", out="focal", sample_rate=8000))
    assert len(grown) == 9 and grown.as_of([stored.fingerprint]).fingerprint == stored.fingerprint
