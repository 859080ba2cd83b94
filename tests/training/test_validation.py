"""The values that each kind of validation gives, with a network whose score is its input's peak."""

import numpy as np
import pytest
import torch

import fastbird
from fastbird.training.build import build_feed
from fastbird.training.validation import Validation
from fastbird.training.world import World
from tests.helpers import CPU, RATE, job_of, network_of, tone, write_audio


def test_a_detector_validates_on_noise_that_it_never_trains_on(shards, background):
    sources = job_of(shards, recipe="nocall", noise=background).sources
    trained, held = (set(sources.noise(0, held).at(np.arange(20))[0]) for held in (False, True))
    assert trained and held and not trained & held


@pytest.fixture
def levels():
    """Each class has five recordings of 12 s: its own tone at 0.1, with one louder second."""
    for number in range(5):
        for name, loud_from, level in (("early", 1, 0.4), ("late", 11, 0.8)):
            samples = tone(12, 500 + 125 * number, 0.1)
            samples[loud_from * RATE :][:RATE] *= level / 0.1
            write_audio(f"levels/{name}/{number}.wav", samples)
    write_audio("hum/a.wav", np.full(6 * RATE, 0.5))
    return fastbird.shard("levels", workers=1)


def validated(monkeypatch, job):
    """Rows of truth for early and late, and the peak that was heard."""
    validation = Validation(job, World(CPU), build_feed(job, World(CPU)), network_of("test_resnet", 2), 3)
    peaks = lambda windows: {"probabilities": windows.amax(1, keepdim=True).expand(-1, 2)}  # noqa: E731
    monkeypatch.setattr(validation._scorer, "on_device", peaks)
    monkeypatch.setattr("fastbird.metrics.summary", lambda truth, scores, known: np.column_stack([truth, scores[:, 0]]))
    return torch.tensor(sorted(validation.metrics().tolist()))


@pytest.mark.parametrize(("crops", "late_peak"), [("openings", 0.1), ("recordings", 0.8)])
def test_a_recording_scores_its_opening_or_its_maximum_up_to_its_last_sample(crops, late_peak, levels, monkeypatch):
    found = validated(monkeypatch, job_of(levels, {"validation.crops": crops}))
    torch.testing.assert_close(found, torch.tensor([[0, 1, late_peak], [1, 0, 0.4]]), atol=2e-3, rtol=0)


def test_made_up_soundscapes_lay_each_opening_in_noise_at_each_level(levels, monkeypatch):
    settings = {"validation.crops": "soundscapes", "validation.snr_db": [0.0, 20.0]}
    found = validated(monkeypatch, job_of(levels, settings, noise=fastbird.shard("hum", unlabelled=True)))
    late_rms, early_rms = 0.1 / 2**0.5, ((4 * 0.1**2 + 0.4**2) / 5 / 2) ** 0.5  # the hum is a constant of that size
    expected = [
        [0, 1, 0.1 + late_rms / 10],
        [0, 1, 0.1 + late_rms],
        [1, 0, 0.4 + early_rms / 10],
        [1, 0, 0.4 + early_rms],
    ]
    torch.testing.assert_close(found, torch.tensor(expected), atol=2e-3, rtol=0)
