"""Models whose window is longer or shorter than a row."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fastbird
from fastbird.models.frames import Readings, reach_of, row_probabilities
from fastbird.models.scorer import Scorer
from tests.helpers import RATE, tone, train, write_audio


class LoudFrames(Scorer):
    """A sound-event model on 20 s, whose half-second frames are sure of any sound."""

    classes, sample_rate, window_samples, identity = ["sound"], RATE, 20 * RATE, "frames"
    reach_seconds = reach_of(20, 5)
    passes = 0

    def outputs(self, windows):
        return self.shared_outputs(windows, Readings.own(len(windows), 5))

    def shared_outputs(self, windows, readings):
        self.passes += len(readings.passes)
        logits = np.where(windows[readings.passes].reshape(-1, 1, 40, RATE // 2).max(axis=3) > 0.1, 20.0, -20.0)
        return {"probabilities": row_probabilities(np.repeat(logits, 2, axis=1)[..., None], 20, readings)}


@pytest.mark.parametrize("seconds", [7, 21.5, 37, 60.2])
@pytest.mark.parametrize("hop", [5, 2.5])
def test_a_call_is_in_its_own_rows_alone(seconds, hop):
    calls = np.arange(0, seconds - 0.2, 1.5)
    for number, call in enumerate(calls):
        samples = np.zeros(round(seconds * RATE), np.float32)
        samples[round((call + 0.1) * RATE) :][: RATE // 10] = 0.5
        write_audio(f"audio/{number:02d}.wav", samples)
    scores = fastbird.predict("audio", LoudFrames(), hop=hop).scores
    for file, start, end, score in scores.iter_rows():
        if end - start >= 1:  # a shorter row reaches back
            assert (score > 0.5) == (start <= calls[int(file[:2])] < end), (file, start)


def test_a_minute_takes_four_passes():
    scorer = LoudFrames()
    assert fastbird.predict(write_audio("a.wav", tone(60)), scorer).scores.height == 12
    assert scorer.passes == 4


def test_an_ensemble_of_three_windows_is_the_mean_of_what_each_makes_of_a_row(corpus, shards, run):
    long = train(shards, {"frontend.hop": 1024}, recipe="sed-large", epochs=1)
    short = train(shards, {"plan.seconds": 3}, epochs=1)
    audio = np.random.default_rng(0).normal(0, 0.02, 40 * RATE).astype(np.float32) + tone(40) * np.linspace(
        0, 1, 40 * RATE
    )
    file = write_audio("a.wav", audio, subtype="FLOAT")
    rows = audio.reshape(8, -1).astype(np.float32)
    alone = [fastbird.predict(file, each).scores[run.classes].to_numpy() for each in (long, run)]
    halves = np.maximum(*(short.scorer().score(part) for part in (rows[:, : 3 * RATE], rows[:, 2 * RATE :])))
    together = fastbird.predict(file, fastbird.export([long, run, short])).scores[run.classes].to_numpy()
    np.testing.assert_allclose(together, np.mean([*alone, halves], axis=0), atol=1e-4)

    # The row from 15 to 20 s is the first of the window from 12.5 to 32.5 s, which has 20 frames.
    scorer = long.scorer()
    window = torch.tensor(audio[None, int(12.5 * RATE) : int(32.5 * RATE)], dtype=torch.float32)
    output = scorer.network(scorer.frontend(window))
    assert output.frames.shape[1] == 20
    weights = output.attention[0, 2:8].exp() * torch.tensor([0.5, 1, 1, 1, 1, 0.5])[:, None]
    expected = ((weights * output.frames[0, 2:8]).sum(0) / weights.sum(0)).sigmoid()
    np.testing.assert_allclose(alone[0][3], expected, atol=1e-5)

    submission = fastbird.predict(file, fastbird.export(short, out="short"), format="kaggle").scores
    np.testing.assert_allclose(submission[run.classes], halves, atol=1e-4)


def test_timed_labels_validate_a_long_window_on_the_rows_that_predict_gives(shards):
    write_audio("field/a.wav", np.concatenate([tone(5, 500 * number) for number in range(1, 9)]))
    Path("labels.csv").write_text("file,start,end,label\na.wav,16,18,riser\n")
    field = fastbird.shard("field", labels="labels.csv")
    run = train(shards, {"plan.seconds": 20.0, "network.head.kind": "sound-event"}, epochs=1, fold=None, validate=field)
    assert run.out_of_fold["start", "end"].rows() == [(start, start + 5) for start in range(0, 40, 5)]
    around = np.concatenate(list(field.audio(0)))[round(7.5 * RATE) : round(27.5 * RATE)]
    np.testing.assert_allclose(run.out_of_fold[run.classes].row(3), run.scorer().score(around[None])[0], atol=1e-5)
