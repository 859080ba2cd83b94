import json
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from packaging.requirements import Requirement

import fastbird
from fastbird.exporting import kaggle_bundle
from tests.helpers import python


def requirements_of(names):
    found = set()
    while new := {metadata.distribution(name).name for name in names} - found:
        found |= new
        listed = [Requirement(text) for name in new for text in metadata.requires(name) or []]
        names = [each.name for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def test_the_notebook_falls_back_only_in_the_rerun_and_needs_only_the_bundled_packages(corpus, run, monkeypatch):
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

    def download_wheels(folder):
        shutil.copy(wheel, folder)
        (folder / "requirements.txt").write_text("empty")

    monkeypatch.setattr(kaggle_bundle, "download_wheels", download_wheels)
    model = fastbird.export(run, kaggle=True, out="input/datasets/me/bundle")
    assert all(path.is_file() for path in model.path.iterdir())
    code = json.loads((model.path / "notebook.ipynb").read_text())["cells"][0]["source"].replace(
        "/kaggle/input", "input"
    )
    data = Path("input/competitions/birdclef")
    shutil.copytree(corpus / "soundscapes", data / "test_soundscapes")
    (data / "test_soundscapes" / "dawn-1.wav").write_text("unreadable")
    ids = [f"dawn-{file}_{end}" for file in (1, 0) for end in (5, 10, 15)]
    pl.DataFrame({"row_id": ids} | dict.fromkeys(run.classes, 0.2)).write_csv(data / "sample_submission.csv")

    Path("input/another-year/test_soundscapes").mkdir(parents=True)
    Path("input/another-year/sample_submission.csv").write_text(f"row_id,other,{run.classes[0]}\n")

    (model.path / wheel).rename("aside")
    with pytest.raises(AssertionError, match="wheels do not install on Python"):
        python("-c", code)
    assert not Path("submission.csv").exists()
    Path("aside").rename(model.path / wheel)
    assert "nothing was scored" in python("-c", code.replace("90", "0.0001"), KAGGLE_IS_COMPETITION_RERUN="1")
    assert Path("submission.csv").read_text() == (data / "sample_submission.csv").read_text()
    printed = python("-c", code)
    assert "Reference scores differ by" in printed and "WARNING" not in printed and "dawn-1.wav" in printed
    found = pl.read_csv("submission.csv")
    expected = fastbird.predict(corpus / "soundscapes" / "dawn-0.wav", model).scores[run.classes]
    assert found["row_id"].to_list() == ids
    np.testing.assert_allclose(found[run.classes][3:], expected, atol=1e-6)

    script = f"""
import sys
bundled, owners = {requirements_of(kaggle_bundle.PACKAGES) | {"fastbird"}}, {metadata.packages_distributions()}
sys.modules |= {{name: None for name, of in owners.items() if not bundled & set(of) and name not in sys.modules}}
from fastbird.cli import main
options = "--format kaggle --minutes 9 --blend rank --out r.csv"
sys.exit(main(["predict", "{data}/test_soundscapes", "--model", "{model.path}", *options.split()]))
"""
    assert "analysed" in python("-c", script)
