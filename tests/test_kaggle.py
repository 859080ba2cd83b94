import json
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from packaging.requirements import Requirement

import fastbird
from fastbird import FastbirdError
from fastbird.conversion import kaggle
from fastbird.scoring import submitting
from tests.helpers import RATE, Peak, python, tone, write_audio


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
    np.testing.assert_allclose(submitting.rank_blend(by_member, np.array([0.75, 0.25]))[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("minutes", "message", "skipped"), [(20, "Forecast", 0), (5, "1 of 3 are left", 0), (2, "Out of time", 1)]
)
def test_members_are_dropped_to_meet_a_deadline(model, monkeypatch, caplog, minutes, message, skipped):
    caplog.set_level("INFO", "fastbird")
    trio = fastbird.Model(model, model.manifest.model_copy(update={"members": model.manifest.members * 3}))
    clock, usual = [0], trio.outputs

    def a_second_for_each_member_and_window(windows, only=None):
        clock[0] += len(windows) * (len(only) if only else 3)
        return usual(windows, only)

    monkeypatch.setattr(trio, "outputs", a_second_for_each_member_and_window)
    monkeypatch.setattr(submitting, "time", type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))
    for name in "ab":
        write_audio(f"test/{name}.wav", tone(320, rate=8000), 8000)
    result = fastbird.predict("test", trio, format="kaggle", minutes=minutes, blend="rank")
    assert result.scores.height == 128 and result.files.filter(status="skipped").height == skipped
    assert message in caplog.text and ("Dropping" in caplog.text) == (minutes < 20) and clock[0] <= 60 * minutes


def test_a_model_of_other_birds_is_refused():
    with pytest.raises(FastbirdError, match="none of the classes"):
        submission("row_id,lark\nb_5,0\n")


def requirements_of(names):
    found = set()
    while new := {metadata.distribution(name).name for name in names} - found:
        found |= new
        listed = [Requirement(text) for name in new for text in metadata.requires(name) or []]
        names = [each.name for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def test_the_notebook_always_leaves_a_submission_and_needs_only_the_bundled_packages(corpus, run, monkeypatch):
    """Here it borrows the installed packages. `tools/check-bundle` runs it on real wheels in a clean Python."""
    wheel = Path("empty-0-py3-none-any.whl")
    Path("empty/empty-0.dist-info").mkdir(parents=True)
    for name, text in {
        "METADATA": "Metadata-Version: 2.1\nName: empty\nVersion: 0",
        "WHEEL": "Wheel-Version: 1.0",
        "RECORD": "",
    }.items():
        Path("empty/empty-0.dist-info", name).write_text(text)
    Path(shutil.make_archive("empty", "zip", "empty")).rename(wheel)
    monkeypatch.setattr(kaggle, "download_wheels", lambda folder: folder.mkdir() or shutil.copy(wheel, folder))
    model = fastbird.export(run, kaggle=True, out="input/datasets/me/bundle")
    code = json.loads((model.path / "notebook.ipynb").read_text())["cells"][0]["source"].replace(
        "/kaggle/input", "input"
    )
    data = Path("input/competitions/birdclef")
    shutil.copytree(corpus / "soundscapes", data / "test_soundscapes")
    (data / "test_soundscapes" / "dawn-1.wav").write_text("unreadable")
    ids = [f"dawn-{file}_{end}" for file in (1, 0) for end in (5, 10, 15)]
    pl.DataFrame({"row_id": ids} | dict.fromkeys(run.classes, 0.2)).write_csv(data / "sample_submission.csv")

    assert "nothing was scored" in python("-c", code.replace("90", "0.0001"))
    assert Path("submission.csv").read_text() == (data / "sample_submission.csv").read_text()
    printed = python("-c", code)
    assert "Reference scores differ by" in printed and "WARNING" not in printed and "dawn-1.wav" in printed
    found = pl.read_csv("submission.csv")
    expected = fastbird.predict(corpus / "soundscapes" / "dawn-0.wav", model).scores[run.classes]
    assert found["row_id"].to_list() == ids
    np.testing.assert_allclose(found[run.classes][3:], expected, atol=1e-6)

    script = f"""
import sys
bundled, owners = {requirements_of(kaggle.PACKAGES) | {"fastbird"}}, {metadata.packages_distributions()}
sys.modules |= {{name: None for name, of in owners.items() if not bundled & set(of) and name not in sys.modules}}
from fastbird.cli import main
options = "--format kaggle --minutes 9 --blend rank --out r.csv"
sys.exit(main(["predict", "{data}/test_soundscapes", "--model", "{model.path}", *options.split()]))
"""
    assert "analysed" in python("-c", script)


def test_whole_file_rows_of_2020_count_towards_a_complete_sample(model):
    for name in ("aa", "bb"):
        write_audio(f"data/test_audio/{name}.wav", tone(30, 500))
    Path("data/sample_submission.csv").write_text("row_id,birds\nsite_3_aa,nocall\nsite_3_bb,nocall\n")
    table = fastbird.predict("data/test_audio", model, format="kaggle").scores
    assert table["row_id"].to_list() == ["site_3_aa", "site_3_bb"]
