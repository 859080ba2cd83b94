import numpy as np
import torch
import torchaudio

from fastbird import Frontend, load_recipe
from fastbird.network.frontend import LogScale
from tests.helpers import tone


def test_a_resize_is_for_one_window():
    resized = Frontend(load_recipe(overrides={"frontend.size": [40, 50]}))
    assert [resized(torch.randn(1, samples)).shape[1:] for samples in (160_000, 320_000)] == [(40, 50), (40, 100)]


def test_the_front_end_is_torchaudios_mel_with_each_clip_on_its_own():
    clips = torch.from_numpy(np.stack([tone(5, 900, 0.9), tone(5, 4000, 1e-3), np.zeros(160_000, np.float32)]))
    found = Frontend(load_recipe())(clips)
    mel = torchaudio.transforms.MelSpectrogram(32_000, 2048, hop_length=512, f_min=20, n_mels=128)
    for clip, spectrogram in zip(clips[:2], found, strict=False):
        decibels = torchaudio.transforms.AmplitudeToDB(top_db=80)(mel(clip))
        torch.testing.assert_close(spectrogram, (decibels - decibels.mean()) / decibels.std(), atol=2e-3, rtol=1e-4)
    assert found.shape == (3, 128, 313)
    assert not found[2].any()


def test_floor_removal_keeps_a_call_and_forgets_the_colour_of_its_background():
    power = torch.ones(3, 8, 20)
    power[1:] *= torch.logspace(0, 3, 8)[:, None]
    power[:2, 2, 5] *= 100
    plain, coloured, no_call = LogScale(load_recipe(overrides={"frontend.remove_floor": True}))(power)
    expected = torch.full((8, 20), -17 / 160 / 3)  # 20 dB, less 3; centred; in units of 3 dB
    expected[2, 5] += 17 / 3
    torch.testing.assert_close(plain, expected)
    torch.testing.assert_close(coloured, expected)
    assert not no_call.any()


def test_loudness_is_kept_only_when_asked_for():
    noise = torch.randn(1, 32_000, generator=torch.Generator().manual_seed(0))
    for keep, gap in ((False, 0), (True, 1)):  # 20 dB
        frontend = Frontend(load_recipe(overrides={"frontend.keep_loudness": keep}))
        assert (frontend(0.1 * noise) - frontend(0.01 * noise) - gap).abs().max() < 1e-3
        assert frontend(0 * noise).isfinite().all()
