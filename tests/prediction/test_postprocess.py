import numpy as np
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.prediction.postprocess import postprocessed
from tests.helpers import RATE, Peak, tone, write_audio


def steps_of(*steps):
    return fastbird.load_recipe(overrides={"postprocess": list(steps)}).postprocess


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"kind": "boost", "classes": ["rare"]}, [1, 0.2, 0.4, 0.2, 0]),
        ({"kind": "spread", "factor": 2}, [0.6, 0.2, 0.4, 0.1, 0]),
        ({"kind": "neighbours"}, [0.35, 0.3, 0.4 / 3, 0.1, 0.05]),
        ({"kind": "file-maximum"}, [0.36, 0.06, 0.12, 0.06, 0]),
    ],
)
def test_post_processing(step, expected):
    scores = np.array([[0.6, 0.1, 0.2, 0.1, 0], [1, 1, 1, 1, 1]], np.float32).T
    found = postprocessed(scores, steps_of(step), ["rare", "common"])
    np.testing.assert_allclose(found.T, [expected, [1] * 5], rtol=1e-6)


@pytest.mark.parametrize("hop", [None, 2.5])
def test_post_processing_never_crosses_into_another_file(hop):
    write_audio("audio/a.wav", np.repeat([0, 0.75], 5 * RATE))
    write_audio("audio/b.wav", np.full(10 * RATE, 0.25))
    scorer = Peak()
    scorer.postprocess = steps_of({"kind": "spread"}, {"kind": "neighbours"}, {"kind": "file-maximum"})
    scores = fastbird.predict("audio", scorer, hop=hop).scores
    assert set(scores.filter(file="b.wav")["peak"]) == {0.25 * 0.25} and scores["peak"][0] > 0


def test_post_processing_can_be_set_on_export_and_shifted_copies_are_averaged(run, model):
    shifted = fastbird.export(run, overrides={"postprocess": [{"kind": "shifted-copies"}]})
    window = (tone(5, 3000) * np.linspace(0, 1, 160_000) ** 9)[None]
    expected = (model.score(window) + model.score(np.roll(window, 1024))) / 2
    np.testing.assert_allclose(shifted.score(window), expected, atol=1e-6)
    with pytest.raises(FastbirdError, match="Only postprocess"):
        fastbird.export(run, overrides={"epochs": 1}, out="other")
