from pathlib import Path

import numpy as np
import pytest

import fastbird
from fastbird import FastbirdError
from tests.helpers import RATE, Peak, feed_of, plan_of, python, tone, write_audio


@pytest.mark.parametrize(
    ("seconds", "hop", "times"),
    [
        (0.3, None, [(0, 0.3)]),
        (5, None, [(0, 5)]),
        (5.01, None, [(0, 5), (5, 5.01)]),
        (61, None, [(start, min(start + 5, 61)) for start in range(0, 61, 5)]),
        (9, 2.5, [(0, 5), (2.5, 7.5), (5, 9)]),
    ],
)
def test_rows_cover_a_file_to_its_end(seconds, hop, times):
    samples = np.zeros(round(seconds * RATE))
    samples[-1] = 0.5
    scores = fastbird.predict(write_audio("a.wav", samples), Peak(), hop=hop).scores
    assert scores["start", "end"].rows() == times
    assert scores["peak"].to_list() == [0] * (len(times) - 1) + [0.5]


@pytest.mark.parametrize("out", [None, "s.csv", "new/s [1].parquet"])
def test_a_long_file_and_two_sites_keep_their_rows_apart(out):
    levels = np.arange(150) / 256
    write_audio("cards/a/0500.WAV", np.repeat(levels, 5 * RATE))
    write_audio("cards/b/0500.WAV", np.full(RATE, 0.75))
    scores = fastbird.predict(["cards/a", "cards/b", "cards/b/0500.WAV"], Peak(), out=out).scores
    assert scores["file"].to_list() == ["a/0500.WAV"] * 150 + ["b/0500.WAV"]
    assert scores["peak"].to_list() == [*levels, 0.75]
    assert not list(Path().rglob(".*fastbird-lock"))


def test_a_short_clip_is_filled_out_as_in_training():
    write_audio("audio/owl/a.wav", tone(1.2345))
    data, heard = fastbird.shard("audio"), []
    scorer = Peak()
    scorer.outputs = lambda windows: heard.append(windows) or {"probabilities": np.zeros((1, 1))}
    fastbird.predict("audio", scorer)
    np.testing.assert_array_equal(heard[0], feed_of(data).load(plan_of(data, 5 * RATE, 1).crops(0)).inputs)


def test_a_window_scores_the_same_alone_and_in_a_batch(model):
    windows = np.stack([tone(5, hz, level) for hz, level in ((500, 0.9), (3000, 0.001), (9000, 0.1))])
    np.testing.assert_array_equal(model.score(windows)[1], model.score(windows[1:2])[0])


def test_unreadable_files_are_named_and_failure_keeps_the_old_scores(caplog):
    write_audio("audio/good.wav", tone(1))
    Path("audio/bad.wav").write_text("text")
    result = fastbird.predict("audio", Peak(), out="s.csv")
    assert result.files["file", "status"].rows() == [("bad.wav", "skipped"), ("good.wav", "analysed")]
    assert "bad.wav" in caplog.text
    before = Path("s.csv").read_bytes()
    with pytest.raises(FastbirdError, match="--strict"):
        fastbird.predict("audio", Peak(), out="s.csv", strict=True)
    with pytest.raises(FastbirdError, match="None of the audio"):
        fastbird.predict("audio/bad.wav", Peak(), out="s.csv")
    assert Path("s.csv").read_bytes() == before


def test_a_table_of_labels_is_not_overwritten_and_nan_is_not_a_score():
    write_audio("a.wav", tone(1))
    Path("labels.csv").write_text("file,start,end,label\na.wav,0,1,47158\n")
    with pytest.raises(FastbirdError, match="did not write it"):
        fastbird.predict("a.wav", Peak(), out="labels.csv")
    scorer = Peak()
    scorer.outputs = lambda windows: {"probabilities": np.full((1, 1), np.nan)}
    with pytest.raises(FastbirdError, match="not a number"):
        fastbird.predict("a.wav", scorer)


def test_shard_predict_and_evaluate_never_import_torch(corpus, model):
    script = f"""
import sys
from fastbird.cli import main
assert main(["shard", "--src", "{corpus}/train_audio", "--workers", "1"]) == 0
assert main(["predict", "{corpus}/soundscapes", "--model", "{model.path}"]) == 0
assert main(["evaluate", "scores.csv", "--truth", "{corpus}/labels.csv", "--report", "r.html"]) == 0
assert main(["detect", "scores.csv", "--clips", "clips", "--threshold", "0.1"]) == 0
assert "torch" not in sys.modules
"""
    assert "roc_auc" in python("-c", script)
