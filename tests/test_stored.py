"""Runs and models that were stored by a release must open in every later one. Never regenerate these files."""

import json
import shutil

import pytest

import fastbird
from tests.helpers import ROOT, tone


@pytest.mark.parametrize("archive", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_and_model_give_the_scores_that_they_gave(archive, tmp_path):
    shutil.unpack_archive(archive, version := tmp_path / archive.stem)
    expected, window = json.loads((version / "scores.json").read_text()), tone(5, 1000) + tone(5, 3100, 0.1)
    exported_anew = fastbird.export(version / "run", data=ROOT / "benchmarks" / "sample")
    for scorer in (fastbird.Run(version / "run").scorer(), fastbird.Model(version / "model"), exported_anew):
        assert dict(zip(scorer.classes, scorer.score(window[None])[0], strict=True)) == pytest.approx(
            expected, abs=1e-3
        )
