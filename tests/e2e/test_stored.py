"""What a release stored must open in every later one. Never regenerate these files."""

import json
import shutil

import numpy as np
import pytest

import fastbird
from fastbird.shards.side_tables import SideTable
from tests.helpers import ROOT, feed_of, plan_of, tone, train

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize("archive", sorted(STORED.glob("version-*.zip")), ids=lambda path: path.name)
def test_a_stored_run_and_model_give_the_scores_that_they_gave(archive, tmp_path):
    shutil.unpack_archive(archive, version := tmp_path / archive.stem)
    expected, window = json.loads((version / "scores.json").read_text()), tone(5, 1000) + tone(5, 3100, 0.1)
    exported_anew = fastbird.export(version / "run", data=ROOT / "benchmarks" / "sample")
    for scorer in (fastbird.Run(version / "run").scorer(), fastbird.Model(version / "model"), exported_anew):
        assert dict(zip(scorer.classes, scorer.score(window[None])[0], strict=True)) == pytest.approx(
            expected, abs=1e-3
        )


def test_stored_shard_sets_give_their_audio_and_their_labels(tmp_path):
    shutil.unpack_archive(STORED / "shards-1.zip", tmp_path)
    focal, timed = fastbird.verify("focal"), fastbird.verify("timed")
    assert focal.classes == timed.classes == ["owl", "wren"] and (len(focal), len(timed)) == (8, 2)
    assert timed.spans["file", "start", "end", "label"].rows() == [
        ("owl/1.wav", 0.1, 0.2, "owl"),
        ("wren/0.wav", 0.3, 0.5, "wren"),
    ]
    assert SideTable(focal, "scores").read()["file"].n_unique() == 8
    for data in (focal, timed):
        crops = plan_of(data, 4800, len(data)).crops(0)
        batch = feed_of(data).load(crops)
        for file, samples, targets in zip(data.index["file"].gather(crops.recording), *batch[:2], strict=True):
            number = int(file[-5])
            np.testing.assert_allclose(
                samples, tone(0.6, [2000, 500][number % 2] + 125 * number, 0.02, 8000), atol=1e-4
            )
            assert targets.tolist() == [number % 2, 1 - number % 2]


def test_a_stored_unfinished_run_ends_as_it_would_have(tmp_path):
    shutil.unpack_archive(STORED / "shards-1.zip", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    run = fastbird.train("focal", overrides=expected["overrides"], out="unfinished", device="cpu")
    assert run.metrics["loss"].to_list() == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("recipe", ["sumix", "quick"])
def test_a_seeded_run_has_the_loss_curve_that_it_had(recipe):
    """Only a change that is meant to alter training may replace a curve."""
    run = train(ROOT / "benchmarks" / "sample", {"epochs": 8}, recipe=recipe)
    expected = json.loads((STORED / "loss-curves.json").read_text())[recipe]
    assert run.metrics["loss"].to_list() == pytest.approx(expected, rel=2e-3)
