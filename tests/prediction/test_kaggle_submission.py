from pathlib import Path

import numpy as np
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.prediction import kaggle_submission
from tests.helpers import RATE, Peak, tone, write_audio


class TwoBirds(Peak):
    classes = ["owl", "wren"]  # noqa: RUF012

    def outputs(self, windows):
        return {"probabilities": super().outputs(windows)["probabilities"] * [1, 0.25]}


def submission(sample, name="b", seconds=10.01):
    write_audio(f"test/{name}.wav", np.resize(np.repeat([0.25, 0.75], 5 * RATE), round(seconds * RATE)))
    Path("sample_submission.csv").write_text(sample)
    fastbird.predict("test", TwoBirds(), format="kaggle", out="submission.csv")
    return Path("submission.csv").read_text().splitlines()


def test_the_sample_gives_the_order_of_rows_and_columns():
    lines = submission("row_id,wren,lark,owl\nb_10,0,0,0\ngone_5,0,0,0\nb_5,0,0,0\n")
    assert lines == ["row_id,wren,lark,owl", "b_10,0.1875,0.0,0.75", "gone_5,0.0,0.0,0.0", "b_5,0.0625,0.0,0.25"]


def test_with_only_example_rows_the_audio_gives_the_rows_and_a_sliver_gets_none():
    write_audio("test/a.wav", np.zeros(0))
    lines = submission("row_id,owl,wren\nexample_5,0,0\n", seconds=60.01)
    assert [line.split(",")[0] for line in lines[1:]] == [f"{name}_{end}" for name in "ab" for end in range(5, 61, 5)]


@pytest.mark.parametrize(
    ("name", "header", "rows"),
    [
        ("7019_COR_20190904", "row_id,birds", ["7019_COR_10,owl", "7019_COR_5,nocall"]),
        ("41e6fe", "row_id,birds", ["site_1_41e6fe_5,nocall", "site_3_41e6fe,owl"]),
        ("scape_1", "row_id,target", ["scape_1_owl_5,False", "scape_1_owl_10,True", "scape_1_wren_10,False"]),
    ],
    ids=["2021", "2020", "2022"],
)
def test_earlier_years_forms(name, header, rows):
    blank = [row.split(",")[0] + ",x" for row in rows]
    assert submission("\n".join([header, *blank]), name) == [header, *rows]


def test_the_recipes_thresholds_decide(monkeypatch):
    rule = {"kind": "threshold", "value": 0.1, "nocall": 0.3}
    monkeypatch.setattr(TwoBirds, "postprocess", fastbird.load_recipe(overrides={"postprocess": [rule]}).postprocess)
    assert submission("row_id,birds\nb_5,x\nb_10,x\n")[1:] == ["b_5,nocall", "b_10,owl wren"]


def test_rank_blending_skips_a_dropped_members_rows():
    by_member = np.array([[0.1, 0.9], [0.2, 0.001], [0.3, np.nan]])[:, :, None]
    expected = [0.75 / 6 + 0.25 * 0.75, 0.75 / 2 + 0.25 * 0.25, 5 / 6]
    np.testing.assert_allclose(
        kaggle_submission.rank_blend(by_member, np.array([0.75, 0.25]))[:, 0], expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("minutes", "message", "skipped"), [(20, "Forecast", 0), (5, "1 of 3 are left", 0), (2, "Out of time", 1)]
)
def test_members_are_dropped_to_meet_a_deadline(model, monkeypatch, caplog, minutes, message, skipped):
    caplog.set_level("INFO", "fastbird")
    trio = fastbird.Model(model, model.manifest.model_copy(update={"members": model.manifest.members * 3}))
    clock, usual = [0], trio.shared_outputs

    def a_second_for_each_member_and_window(windows, readings, only=None):
        clock[0] += len(windows) * (len(only) if only else 3)
        return usual(windows, readings, only)

    monkeypatch.setattr(trio, "shared_outputs", a_second_for_each_member_and_window)
    monkeypatch.setattr(kaggle_submission, "time", type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))
    for name in "ab":
        write_audio(f"test/{name}.wav", tone(320))
    result = fastbird.predict("test", trio, format="kaggle", minutes=minutes, blend="rank")
    assert result.scores.height == 128 and result.files.filter(status="skipped").height == skipped
    assert message in caplog.text and ("Dropping" in caplog.text) == (minutes < 20) and clock[0] <= 60 * minutes


def test_a_model_of_other_birds_is_refused():
    with pytest.raises(FastbirdError, match="none of the classes"):
        submission("row_id,lark\nb_5,0\n")


def test_whole_file_rows_of_2020_count_towards_a_complete_sample(model):
    for name in ("aa", "bb"):
        write_audio(f"data/test_audio/{name}.wav", tone(30, 500))
    Path("data/sample_submission.csv").write_text("row_id,birds\nsite_3_aa,nocall\nsite_3_bb,nocall\n")
    table = fastbird.predict("data/test_audio", model, format="kaggle").scores
    assert table["row_id"].to_list() == ["site_3_aa", "site_3_bb"]
