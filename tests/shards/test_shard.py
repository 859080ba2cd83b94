import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import webdataset

import fastbird
from fastbird import FastbirdError, ShardSet
from fastbird.shards.shardset import ShardManifest
from tests.helpers import RATE, flip_bit, folder_bytes, job_of, tone, write_audio


def source_pcm(corpus, file):
    return soundfile.read(corpus / "train_audio" / file, dtype="int16")[0]


def write_files(*names):
    for number, name in enumerate(names):
        write_audio(f"train_audio/{name}", tone(0.2, 500 + 100 * number))


def test_the_same_input_gives_the_same_bytes_anywhere_and_on_any_number_of_cores(corpus, shards):
    shutil.copytree(corpus / "train_audio", "elsewhere/train_audio", copy_function=shutil.copy)
    for table in ("train_metadata.csv", "eBird_Taxonomy.csv"):
        shutil.copy(corpus / table, "elsewhere")
    again = fastbird.shard("elsewhere/train_audio", workers=2)
    assert again.path == Path("shards/train_audio")
    assert folder_bytes(again) == folder_bytes(shards)
    assert not shards.index["primary"].is_sorted()


def test_webdataset_reads_every_recording(corpus, shards):
    samples = list(webdataset.WebDataset([str(tar) for tar in shards.tars], shardshuffle=False))
    assert [sample["__key__"] for sample in samples] == shards.index["key"].to_list()
    for sample in samples:
        facts = json.loads(sample["json"])
        assert facts["file"].startswith(facts["primary"])
        np.testing.assert_array_equal(
            soundfile.read(io.BytesIO(sample["flac"]), dtype="int16")[0], source_pcm(corpus, facts["file"])
        )


def test_dalis_tar_reader_reads_every_recording(corpus, shards):
    dali = pytest.importorskip("nvidia.dali")
    with dali.Pipeline(len(shards), 1, None) as pipeline:
        members, _ = dali.fn.readers.webdataset(paths=[str(tar) for tar in shards.tars], ext=["flac", "json"])
        pipeline.set_outputs(dali.fn.decoders.audio(members, dtype=dali.types.INT16, downmix=True)[0])
    (decoded,) = pipeline.run()
    for row, file in enumerate(shards.index["file"]):
        np.testing.assert_array_equal(decoded.at(row), source_pcm(corpus, file))


@pytest.mark.skipif(not shutil.which("flac"), reason="needs the flac tool")
def test_the_reference_tool_accepts_every_member_and_its_md5(shards):
    with tarfile.open(shards.tars[0]) as tar:
        for key in shards.index["key"]:
            Path(f"{key}.flac").write_bytes(tar.extractfile(f"{key}.flac").read())
    tested = subprocess.run(
        ["flac", "--test", "--warnings-as-errors", *Path().glob("*.flac")], capture_output=True, text=True
    )
    assert tested.returncode == 0 and tested.stderr.count("ok") == len(shards)


def test_a_large_set_rolls_over_into_several_tars(corpus, shards, monkeypatch):
    monkeypatch.setattr("fastbird.shards.packing.TAR_BYTES", 1_000_000)
    several = fastbird.verify(fastbird.shard(corpus / "train_audio", workers=1))
    assert len(several.tars) > 3 and several.fingerprint == shards.fingerprint
    for shard, offset in several.index["shard", "offset"].rows():
        assert several.tars[shard].read_bytes()[offset : offset + 4] == b"fLaC"


def test_labels_come_from_birdclef_metadata_and_classes_from_the_taxonomy(caplog):
    write_files("007/a.ogg", "7/b.ogg", "7/no row.ogg")
    Path("taxonomy.csv").write_text("primary_label,name\n7,x\nunheard,y\n007,z\n")
    Path("train.csv").write_text(
        "primary_label,secondary_labels,filename,author,license\n"
        "007,\"['7', '007', 'stranger']\",007/a.ogg,Ann,CC0\n7,[''],b.ogg,,\n7,[],gone.ogg,,\n"
    )
    data = fastbird.shard("train_audio")
    assert data.classes == ["7", "unheard", "007"]
    assert data.index.sort("file")["file", "primary", "secondary", "license"].rows() == [
        ("007/a.ogg", "007", ["7"], "CC0"),
        ("7/b.ogg", "7", [], None),
    ]
    assert all(name in caplog.text for name in ("stranger", "gone.ogg", "no row.ogg"))


def test_labels_come_from_folder_names_without_metadata():
    write_files("Tawny Owl/site 1/a.b [1].WAV", "wrén/12:30.flac", "wrén/._sidecar.wav", "loose.wav")
    data = fastbird.shard("train_audio")
    assert data.classes == data.manifest.unvalidated == ["Tawny Owl", "wrén"]
    assert list(data.manifest.left_out) == ["loose.wav"] and len(data) == 2


def test_an_unreadable_file_is_named_and_skipped_or_is_an_error_if_strict(caplog):
    write_files("owl/good.wav")
    Path("train_audio/owl/empty.ogg").touch()
    Path("train_audio/owl/text.mp3").write_text("not audio")
    with pytest.raises(FastbirdError, match="--strict"):
        fastbird.shard("train_audio", strict=True)
    with pytest.raises(FastbirdError, match="shard set"):
        ShardSet("shards/train_audio")
    data = fastbird.shard("train_audio")
    assert len(data) == 1 and set(data.manifest.left_out) == {"owl/empty.ogg", "owl/text.mp3"}
    assert "empty.ogg" in caplog.text and "text.mp3" in caplog.text
    Path("train_audio/owl/good.wav").unlink()
    with pytest.raises(FastbirdError, match="None of the recordings"):
        fastbird.shard("train_audio", out="other")


def test_a_finished_set_is_kept_and_never_passed_off_as_changed_input():
    write_files("owl/a.wav")
    before = folder_bytes(fastbird.shard("train_audio"))
    fastbird.shard("train_audio")
    write_audio("train_audio/owl/a.wav", tone(0.2, 3000))
    with pytest.raises(FastbirdError, match="other recordings"):
        fastbird.shard("train_audio")
    assert folder_bytes("shards/train_audio") == before


def test_a_second_writer_is_turned_away():
    write_files("owl/a.wav")
    with ShardManifest.claim(Path("out")), pytest.raises(FastbirdError, match="Another command"):
        fastbird.shard("train_audio", out="out")


def test_damage_is_named_with_its_recording(shards):
    data = ShardSet(shutil.copytree(shards, "copy"))
    flip_bit(data.tars[0], data.index["offset"][3] + 500)
    with pytest.raises(FastbirdError, match=data.index["file"][3]):
        fastbird.verify(data)
    data.tars[0].write_bytes(data.tars[0].read_bytes()[: data.index["offset"][-1]])
    with pytest.raises(FastbirdError, match=data.index["file"][-1]):
        ShardSet("copy")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format_version": 2', '"format_version": 3', "Upgrade"), ('"index.parquet"', '"../index.parquet"', "damaged")],
)
def test_a_newer_or_escaping_manifest_is_refused(shards, old, new, message):
    manifest = Path(shutil.copytree(shards, "copy"), "manifest.json")
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(FastbirdError, match=message):
        ShardSet("copy")


def test_max_seconds_keeps_each_start_and_a_full_disk_names_the_value_that_fits(monkeypatch):
    for name, seconds in (("owl/long", 100), ("owl/short", 3)):
        write_audio(f"audio/{name}.wav", tone(seconds))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))
    with pytest.raises(FastbirdError, match="--max-seconds 30 would fit"):
        fastbird.shard("audio", workers=1)
    data = fastbird.shard("audio", max_seconds=30, workers=1)
    assert sorted(data.index["samples"]) == [3 * RATE, 30 * RATE] and not data.manifest.partial
    np.testing.assert_allclose(np.concatenate(list(data.audio(data.index["samples"].arg_max()))), tone(30), atol=1e-4)
    with pytest.raises(FastbirdError, match="other recordings, labels or options"):
        fastbird.shard("audio", max_seconds=20)


def test_a_part_of_the_name_can_be_the_site_and_scored_birds_reach_the_recipe():
    for number in range(20):
        write_audio(f"audio/{'ab'[number % 2]}/{number}_S{number // 4}_x.wav", tone(0.1, 500 + number))
    Path("scored_birds.json").write_text('["b", "elsewhere"]')
    with pytest.raises(FastbirdError, match="does not match"):
        fastbird.shard("audio", group_by="name:_(S1)_")
    data = fastbird.shard("audio", group_by=r"name:_(S\d+)_", workers=1)
    sites = data.index.with_columns(site=data.index["file"].str.extract(r"(S\d)"))
    assert sites["site", "fold"].n_unique() == sites["fold"].n_unique() == 5
    assert job_of(data, {"targets.scored_weight": 1.5}).recipe.targets.scored == ("b",)
    assert job_of(data).recipe.targets.scored == ()
