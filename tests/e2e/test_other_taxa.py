from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import fastbird
from fastbird import FastbirdError
from fastbird.audio.band import Band
from fastbird.recipe.fitting import fitted_frontend
from tests.helpers import tone, write_audio


@pytest.mark.parametrize(
    ("band", "window", "rate", "pitches"),
    [("20-120k", 0.1, 384_000, (45_000, 85_000)), ("20-200", 2, 44_100, (56, 110))],
)
def test_a_band_and_a_window_are_enough(band, window, rate, pitches):
    random = np.random.default_rng(0)

    def call(hz):
        samples = tone(window, hz * random.uniform(0.97, 1.03), 0.1, rate)
        return samples * np.hanning(len(samples)) ** 8 + random.normal(0, 0.003, len(samples))

    for name, hz in zip("ab", pitches, strict=True):
        for number in range(10):
            write_audio(f"train_audio/{name}/{number}.wav", call(hz), rate)
    tiny = {"arch": "timm/test_resnet", "pretrained": False, "overrides": {"network.frozen": 0}, "epochs": 30}
    run = fastbird.train(fastbird.shard("train_audio", band=band), recipe="quick", band=band, window=window, **tiny)
    write_audio("night/x.wav", np.concatenate([call(hz) for hz in pitches]), rate)
    scores = fastbird.predict("night", fastbird.export(run), out="s.csv").scores
    assert scores["end"].to_list() == [window, 2 * window] and scores["a", "b"].to_numpy().argmax(1).tolist() == [0, 1]

    fastbird.detect("s.csv", threshold=0, merge=False, format="raven", out="found", clips="clips")
    boxes = pl.read_csv("found/x.Table.1.selections.txt", separator="\t")
    assert set(boxes["Low Freq (Hz)", "High Freq (Hz)"].rows()) == {Band.parse(band)}
    samples, clip_rate = soundfile.read(next(Path("clips/a").glob("*_0.0s_*")))
    assert np.abs(np.fft.rfft(samples)).argmax() * clip_rate / len(samples) == pytest.approx(pitches[0], rel=0.05)
    truth = pl.DataFrame({"file": "x.wav", "start": 0, "end": window, "label": "b"})
    fastbird.evaluate("s.csv", truth, report="r.html")
    page = Path("r.html").read_text()
    assert "<b>model</b>" in page and ">100</text>" in page and (">kHz<" in page) == (rate > 48_000)


@given(st.floats(0.1, 20), st.floats(1, 5.3), st.floats(0, 0.6), st.sampled_from(["quick", "sumix"]))
def test_a_fitted_front_end_has_no_empty_filter(seconds, log_high, share, recipe):
    band = Band(share * 10**log_high, 10**log_high)
    try:
        fitted = fitted_frontend(fastbird.load_recipe(recipe).frontend, band.sample_rate, seconds, band)
    except FastbirdError:
        assert (band.high_hz - band.low_hz) * seconds < 100
        return
    frontend = fastbird.Frontend(fastbird.load_recipe(recipe, fitted | {"plan.seconds": seconds}))
    assert frontend.mel.mel_scale.fb.any(dim=0).all()


def test_boxes_suggest_the_band():
    write_audio("audio/a.wav", tone(1, 45_000, rate=384_000), 384_000)
    Path("a.txt").write_text(
        "Begin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tSpecies\n0\t1\t40000\t80000\tbat\n"
    )
    with pytest.raises(FastbirdError, match="--band 32000-100000"):
        fastbird.shard("audio", labels="a.txt")
    data = fastbird.shard("audio", labels="a.txt", band="32000-100000")
    assert (data.manifest.sample_rate, data.summary()["band_of_boxes"]) == (256_000, "32000-100000")
    with pytest.raises(FastbirdError, match="--band 32000-100000"):
        fastbird.train(data)
    with pytest.raises(FastbirdError, match="LOW-HIGH"):
        fastbird.train(data, band="200-20")
