from pathlib import Path

import numpy as np
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.exporting.weights import best_blend, shares_of
from fastbird.models.exported import MelPower
from tests.helpers import train


def test_an_ensemble_across_front_ends_is_its_members_weighted_mean(corpus, shards, run, monkeypatch):
    Path("classes.csv").write_text("\n".join(["label", *run.classes[::-1]]))
    slow = fastbird.shard(corpus / "train_audio", classes="classes.csv", sample_rate=16_000, workers=1)
    runs = [
        run,
        train(shards, seed=1, arch="test_efficientnet"),
        train(slow, {"frontend.sample_rate": 16_000, "plan.seconds": 7}),
    ]
    model = fastbird.export(runs, weights=[2, 1, 1])
    alone = [fastbird.predict(corpus / "soundscapes", each).scores[run.classes].to_numpy() for each in runs]
    calls, usual = [], MelPower.__call__
    monkeypatch.setattr(MelPower, "__call__", lambda *arguments: calls.append(1) or usual(*arguments))
    together = fastbird.predict(corpus / "soundscapes", model).scores[run.classes]
    np.testing.assert_allclose(together, np.average(alone, 0, [2, 1, 1]), atol=1e-3)
    assert len(calls) == 2 * 6 and model.learnt >= run.learnt
    with pytest.raises(FastbirdError, match="3 positive numbers"):
        fastbird.export(runs, weights=[1, 1], out="other")


def test_fitted_shares_favour_the_better_member_and_folds_of_a_recipe_split_theirs(shards, run):
    # The blend gives 0.9 w + 0.1 (1 - w) to a class that is there 70% of the time, so w is 0.75.
    truth = (np.arange(10) < 7)[:, None]
    np.testing.assert_allclose(
        best_blend(np.array([0.9, 0.1])[:, None, None] * np.ones((10, 1)), truth), [0.75, 0.25], atol=1e-3
    )
    sibling, untrained = train(shards, epochs=6, fold=1), train(shards, {"update.lr": 1e-9})
    shares = shares_of([run, sibling, untrained], "fit")
    assert shares[0] == shares[1] > 0.4 and sum(shares) == pytest.approx(1)
    with pytest.raises(FastbirdError, match="same folds"):
        shares_of([sibling, untrained], "fit")
