import io
import shutil
import tarfile
from contextlib import closing

import numpy as np
import pytest
import soundfile
import torch

import fastbird
from fastbird import FastbirdError, ShardSet
from fastbird.feed.loader import choose_loader
from fastbird.feed.plan import Crops
from tests.helpers import CPU, ROOT, feed_of, flip_bit, plan_of, tone, write_audio

SAMPLE = ROOT / "benchmarks" / "sample"


CUDA = torch.device("cuda", 0)


LOADERS = [
    pytest.param("cpu", CPU, id="cpu"),
    pytest.param("dali", CPU, id="dali-cpu"),
    pytest.param("triton", CPU, id="triton-interpreter"),
    *(pytest.param(name, CUDA, id=f"{name}-cuda", marks=pytest.mark.gpu) for name in ("cpu", "triton", "dali")),
]


def open_feed(data, loader, device):
    if loader != "cpu":
        pytest.importorskip({"dali": "nvidia.dali", "triton": "triton"}[loader])
    if loader == "triton" and device == CPU and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    return closing(feed_of(data, loader, device))


def expected_inputs(data, crops):
    """From whole recordings, read by tarfile and libsndfile."""
    rows = []
    for recording, start in zip(crops.recording, crops.start, strict=True):
        row = data.index.row(int(recording), named=True)
        with tarfile.open(data.tars[row["shard"]]) as tar:
            content = tar.extractfile(f"{row['key']}.{data.manifest.codec}").read()
        samples = soundfile.read(io.BytesIO(content), dtype="float32")[0][start:] / np.float32(row["gain"])
        rows.append(np.tile(samples, -(-crops.window // len(samples)))[: crops.window])
    return np.stack(rows)


def awkward_crops(data, window):
    """Random crops, then every recording's opening and its very end."""
    samples, every = data.index["samples"].to_numpy(), np.arange(len(data))
    drawn = plan_of(data, window, len(data)).crops(0)
    recording = np.concatenate([drawn.recording, every, every])
    start = np.concatenate([drawn.start, 0 * every, np.maximum(samples - window, 0)])
    return Crops(recording, start, np.minimum(samples[recording], window), window)


@pytest.mark.parametrize(("loader", "device"), LOADERS)
def test_every_loader_yields_the_planned_samples(loader, device):
    data = ShardSet(SAMPLE)
    crops = awkward_crops(data, 3000)
    fewer = Crops(crops.recording[:3], crops.start[:3], crops.length[:3], 3000)
    plan = [crops] if (loader, device) == ("triton", CPU) else [crops, fewer, crops]
    with open_feed(data, loader, device) as feed:
        batches = list(feed.batches(plan))
    for planned, batch in zip(plan, batches, strict=True):
        assert {tensor.device for tensor in batch[:5]} == {device}
        np.testing.assert_array_equal(batch.inputs.cpu().numpy(), expected_inputs(data, planned))


@pytest.mark.parametrize(("loader", "device"), LOADERS)
def test_every_loader_names_a_damaged_recording(loader, device):
    data = ShardSet(shutil.copytree(SAMPLE, "copy"))
    victim = int(data.index["size"].arg_max())
    row = data.index.row(victim, named=True)
    flip_bit(data.tars[0], row["offset"] + 42 + 300)
    crops = Crops(np.array([victim]), np.array([0]), np.array([3000]), 3000)
    with open_feed(data, loader, device) as feed, pytest.raises(FastbirdError, match=row["file"]):
        list(feed.batches([crops]))


def test_a_wrong_gpu_decoder_is_caught_on_the_first_batch_and_damage_after_it(monkeypatch):
    decoder = pytest.importorskip("fastbird.feed.triton_decoder")
    data = ShardSet(SAMPLE)
    crops = plan_of(data, 3000, 4).crops(0)
    right = feed_of(data)._decode(crops)
    answers = iter([(right + 1, False), (right, False), (right, True)])

    def fake_kernel(pcm, *_):
        samples, damaged = next(answers)
        pcm.copy_(samples)
        return torch.tensor([[False], [False], [damaged], [False]])

    monkeypatch.setattr(decoder, "decode_into", fake_kernel)
    feed = feed_of(data, "triton")
    with pytest.raises(FastbirdError, match="--loader cpu"):
        feed.load(crops)
    feed.load(crops)
    with pytest.raises(FastbirdError, match=data.index["file"][int(crops.recording[2])]):
        feed.load(crops)


def test_wav_shards_give_the_same_batches_as_flac(corpus, shards):
    wav = fastbird.shard(corpus / "train_audio", codec="wav", workers=1)
    crops = awkward_crops(shards, 160_000)
    assert (crops.length < 160_000).any()
    for from_wav, from_flac in zip(feed_of(wav).load(crops)[:5], feed_of(shards).load(crops)[:5], strict=True):
        assert torch.equal(from_wav, from_flac)
    assert wav.fingerprint == shards.fingerprint


@pytest.mark.parametrize("level", [1e-6, 3.0])
def test_very_quiet_and_over_full_scale_audio_comes_back_at_its_level(level):
    write_audio("audio/owl/a.wav", tone(1, level=level), subtype="FLOAT")
    data = fastbird.shard("audio")
    batch = feed_of(data).load(plan_of(data, 32_000, 1).crops(0))
    np.testing.assert_allclose(batch.inputs[0], tone(1, level=level), atol=level * 1e-4)


def test_a_flipped_bit_in_a_wav_shard_is_named_even_outside_the_crop(corpus):
    data = fastbird.shard(corpus / "train_audio", codec="wav", workers=1)
    flip_bit(data.tars[0], data.index["offset"][2] + data.index["size"][2] - 1)
    with pytest.raises(FastbirdError, match=data.index["file"][2]):
        feed_of(data).load(Crops(np.array([1, 2]), np.array([0, 0]), np.array([100, 100]), 100))


def test_the_gpu_decoder_is_the_default_on_cuda(monkeypatch):
    monkeypatch.setattr("fastbird.devices.toolchain.triton_problem", lambda _: None)
    assert choose_loader("auto", CUDA, "flac") == "triton"
    assert choose_loader("auto", CUDA, "wav") == choose_loader("auto", CPU, "flac") == "cpu"
    with pytest.raises(FastbirdError, match="needs a CUDA device"):
        choose_loader("triton", CPU, "flac")
