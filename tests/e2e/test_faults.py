"""Kills, full disks, rivals and strangers. `tools/kill-test` kills real processes at random moments."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import fastbird
from fastbird import FastbirdError, limits
from fastbird.cli import main
from fastbird.files.outputs import claimed
from fastbird.prediction import resume
from fastbird.shards import packing
from fastbird.shards import shard as write
from tests.helpers import RATE, TINY_FLAGS, Peak, folder_bytes, python, results_in, tone, train, write_audio


class Counting(Peak):
    def __init__(self, dies_after=None):
        self.heard, self.dies_after = 0, dies_after

    def outputs(self, windows):
        if self.heard == self.dies_after:
            raise KeyboardInterrupt
        self.heard += len(windows)
        return super().outputs(windows)


@pytest.fixture
def interrupted(monkeypatch):
    """Five files of 40 windows, of which three are finished."""
    monkeypatch.setattr(resume, "_SECONDS_BETWEEN_COMMITS", -1)
    for number in range(5):
        write_audio(f"audio/{number}.wav", np.full(24 * RATE + 16_000, number / 8))
    with pytest.raises(KeyboardInterrupt):
        fastbird.predict("audio", Counting(dies_after=128), out="s.csv", hop=0.5)
    assert not Path("s.csv").exists()


def test_predict_carries_on_to_the_same_output(interrupted):
    fastbird.predict("audio", scorer := Counting(), out="s.csv", hop=0.5)
    fastbird.predict("audio", Peak(), out="unbroken.csv", hop=0.5)
    assert scorer.heard == 80 and Path("s.csv").read_bytes() == Path("unbroken.csv").read_bytes()
    assert Path("s.csv.ledger.csv").read_bytes() == Path("unbroken.csv.ledger.csv").read_bytes()


def test_predict_reuses_nothing_of_a_changed_file(interrupted):
    times = Path("audio/0.wav").stat()
    write_audio("audio/0.wav", np.full(24 * RATE + 16_000, 0.875))
    os.utime("audio/0.wav", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fastbird.predict("audio", scorer := Counting(), out="s.csv", hop=0.5).scores["peak"][0] == 0.875
    assert scorer.heard == 120


def test_predict_reuses_nothing_of_another_model(interrupted):
    scorer = Counting()
    scorer.identity = "another"
    fastbird.predict("audio", scorer, out="s.csv", hop=0.5)
    assert scorer.heard == 200


def test_twenty_good_files_and_three_bad_ones_give_twenty_results_and_a_ledger():
    for number in range(20):
        write_audio(f"audio/owl/{number}.wav", tone(0.1, 500 + number))
    Path("audio/owl/empty.wav").touch()
    Path("audio/owl/text.wav").write_text("text")
    write_audio("audio/owl/header.wav", np.zeros(0))
    assert fastbird.predict("audio", Peak(), out="s.csv").scores["file"].n_unique() == 20
    bad = [f"owl/{name}.wav" for name in ("empty", "header", "text")]
    assert pl.read_csv("s.csv.ledger.csv").filter(status="skipped").drop_nulls("problem")["file"].to_list() == bad
    assert sorted(fastbird.shard("audio").manifest.left_out) == bad


def test_shard_carries_on_after_its_last_finished_tar(corpus, monkeypatch):
    monkeypatch.setattr(packing, "TAR_BYTES", 1_000_000)
    unbroken = fastbird.shard(corpus / "train_audio", out="unbroken", workers=1)
    calls, usual = [], write.encode_file

    def encode(*arguments):
        calls.append(1)
        if len(calls) == 15:
            raise KeyboardInterrupt
        return usual(*arguments)

    monkeypatch.setattr(write, "encode_file", encode)
    with pytest.raises(KeyboardInterrupt):
        fastbird.shard(corpus / "train_audio", workers=1)
    assert folder_bytes(fastbird.shard(corpus / "train_audio", workers=1)) == folder_bytes(unbroken)
    assert len(calls) < 32


def test_shard_says_early_that_the_disk_is_too_small(corpus, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1_000_000))
    with pytest.raises(FastbirdError, match="need about"):
        fastbird.shard(corpus / "train_audio")
    assert not list(Path().rglob("*.tar"))


@contextmanager
def files_limited_to(size):
    """Writes fail as on a full disk, in libraries too."""
    handler, before = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("command", "size"),
    [
        ("shard --src {corpus}/train_audio --workers 1 --out out", 100_000),
        ("train --data {shards} --device cpu --out out " + " ".join(TINY_FLAGS), 100_000),
        ("export {run} --out out", 100_000),
        ("predict {corpus}/soundscapes --model {model} --out out.parquet", 2_000),
        ("predict {corpus}/soundscapes --model {model} --hop 0.1 --out out.csv", 10_000),
    ],
    ids=["shard", "train", "export", "predict", "predict-csv"],
)
def test_a_full_disk_gives_a_message_and_the_same_command_then_succeeds(
    command, size, corpus, shards, run, model, capsys
):
    words = command.format(corpus=corpus, shards=shards.path, run=run.path, model=model.path).split()
    with files_limited_to(size):
        assert main(words) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: ")
    assert not {"out/manifest.json", "out.csv", "out.parquet"} & set(results_in("."))
    assert main(words) == 0


def test_a_second_predict_to_one_file_is_turned_away():
    write_audio("a.wav", tone(1))
    with claimed(Path("s.csv")), pytest.raises(FastbirdError, match="Another command"):
        fastbird.predict("a.wav", Peak(), out="./s.csv")


def test_a_reader_threads_error_ends_training(shards, monkeypatch):
    def unplugged(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", unplugged)
    with pytest.raises(OSError, match="Input/output"):
        train(shards)


def test_resuming_with_other_data_names_the_difference(run, corpus):
    other = fastbird.shard(corpus / "train_audio", group_by="folder", workers=1)
    with pytest.raises(FastbirdError, match="other data"):
        train(other, epochs=6, out=run)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").resolve(),)


def test_a_strangers_checkpoint_runs_no_code(run, shards):
    shutil.copytree(run, "run")
    Path("run/manifest.json").rename("run/setup.json")
    Path("run/.unfinished-run").touch()
    torch.save({"steps_done": Trap()}, "run/checkpoint.pt")
    with pytest.raises(FastbirdError, match="damaged"):
        train(shards, epochs=6, out="run")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("kind", "file"), [("shards", "index.parquet"), ("run", "weights.safetensors"), ("model", "member-0.xml")]
)
def test_a_link_out_of_a_folder_and_a_newer_version_are_refused(kind, file, request):
    original = request.getfixturevalue(kind)
    use = {
        "shards": fastbird.ShardSet,
        "run": lambda path: fastbird.Run(path).network(),
        "model": lambda path: fastbird.Model(path).load(),
    }[kind]
    link = Path(shutil.copytree(original, "copy"), file)
    link.unlink()
    link.symlink_to(original.path / file)
    with pytest.raises(FastbirdError, match="outside its folder"):
        use("copy")
    manifest = Path("copy/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(FastbirdError, match="Upgrade fastbird"):
        use("copy")


def test_nothing_reaches_for_the_network(corpus, run):
    script = f"""
import os, sys
tried = []
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        tried.append(arguments)
        raise OSError("no network")
sys.addaudithook(refuse)
import fastbird, fastbird.exporting.int8, huggingface_hub.constants
fastbird.predict("{corpus}/soundscapes", fastbird.export("{run.path}"))
assert not tried and huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY, tried
print(os.listdir(os.environ["HOME"]))
"""
    Path("home").mkdir()
    assert "intel" not in python("-c", script, HOME=str(Path("home").resolve()), CI="", HF_HUB_DISABLE_TELEMETRY="")


def test_limits_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "SAMPLES_TO_SHARD", 2 * RATE)
    write_audio("audio/owl/long.wav", tone(3))
    write_audio("audio/owl/wide.wav", np.zeros((10, 65)))
    write_audio("audio/wren/short.wav", tone(1))
    left_out = fastbird.shard("audio").manifest.left_out
    assert "split it" in left_out["owl/long.wav"] and "65 channels" in left_out["owl/wide.wav"]
    monkeypatch.setattr(limits, "CLASSES", 1)
    with pytest.raises(FastbirdError, match="2 classes"):
        fastbird.shard("audio", out="other")
    monkeypatch.setattr(limits, "TABLE_BYTES", 10)
    Path("audio.csv").write_text("filename,label\n")
    with pytest.raises(FastbirdError, match="larger than"):
        fastbird.shard("audio", out="other")


def test_ctrl_c_does_not_crash_after_models_were_used_and_dropped(model):
    program = f"""
import signal, fastbird
models = [fastbird.Model({str(model.path)!r}) for _ in range(2)]
for number in range(2):
    models[number].load()
del models[0], models[0]
signal.raise_signal(signal.SIGINT)
"""
    assert "KeyboardInterrupt" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
