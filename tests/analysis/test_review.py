import re
import shutil
from pathlib import Path

import guano
import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

import fastbird
from fastbird.analysis.calibration import threshold_for
from tests.helpers import Peak, job_of, tone, write_audio


def verdicts(count, seed):
    random = np.random.default_rng(seed)
    scores = random.uniform(0.05, 0.99, count)
    return random.random(count) < expit(0.5 + 1.5 * logit(scores)), scores


def test_with_many_verdicts_the_threshold_is_plain_logistic_regressions():
    is_right, scores = verdicts(3000, 0)
    fit = LogisticRegression(C=1e9).fit(logit(scores)[:, None], is_right)
    expected = expit((logit(0.9) - fit.intercept_[0]) / fit.coef_[0, 0])
    assert threshold_for(is_right, scores, 0.9)["threshold"] == pytest.approx(expected, abs=1e-3)


def test_the_interval_holds_the_true_threshold_about_as_often_as_it_says():
    true = expit((logit(0.9) - 0.5) / 1.5)
    found = [threshold_for(*verdicts(80, seed), 0.9) for seed in range(60)]
    assert 50 <= sum(each["threshold_low"] < true < each["threshold_high"] for each in found) < 60


def test_what_supports_no_threshold_gets_none():
    scores = np.linspace(0.1, 0.9, 30)
    split = threshold_for(scores > 0.5, scores, 0.9)
    assert split["threshold_low"] < split["threshold"] < split["threshold_high"] and 0.5 < split["threshold"] < 0.65
    for is_right, count, note in [
        (scores > 0.3, 19, "under 20"),
        (scores > 0.11, 30, "under 3 are wrong"),
        (scores < 0.5, 30, "no more often"),
        (np.arange(30) % 3 == 2, 30, "no reviewed score"),
    ]:
        found = threshold_for(is_right[:count], scores[:count], 0.9)
        assert list(found) == ["note"] and note in found["note"]


@pytest.fixture
def scored():
    """Two sites with the same file names, two days each, and a score for each window that tells which it is."""
    for number, name in enumerate(f"{site}/2024050{day}_050000.wav" for site in "ab" for day in (1, 2)):
        levels = 0.1 + 0.02 * number + 0.1 * np.arange(8)
        write_audio(f"season/{name}", np.concatenate([tone(5, level=level) for level in levels]), subtype="FLOAT")
    fastbird.predict("season", Peak(), out="s.csv", timezone="UTC+2")


def sort_clips(is_right):
    for path in sorted(Path("review/peak").glob("*.wav")):
        (folder := path.parent / ("Positive" if is_right(float(path.name[:5])) else "Negative")).mkdir(exist_ok=True)
        shutil.move(path, folder)


def waiting():
    return sorted(float(path.name[:5]) for path in Path("review/peak").glob("*.wav"))


def test_rounds_skip_what_is_sorted_and_give_a_threshold(scored):
    for _ in range(2):
        fastbird.detect("s.csv", threshold=0, clips="review", clips_per_species=12)
        first = next(Path("review/peak").glob("*.wav"))
        metadata = guano.GuanoFile(str(first))
        index = pl.read_csv("review/index.csv")
        (row,) = index.filter(clip=f"peak/{first.name}").to_dicts()
        assert (metadata["Site Name"], metadata["Timestamp"].isoformat()) == (row["site"], row["datetime"])
        assert row["datetime"].endswith(f"T05:00:{row['start']:02.0f}+02:00")
        sort_clips(lambda score: score > 0.45)
        index.with_columns(note=pl.col("score") if "note" not in index.columns else "note").write_csv(
            "review/index.csv", separator=";", decimal_comma=True
        )
    assert index.height == index["file", "start"].n_unique() == 24 and index["note"].null_count() == 12

    result = fastbird.evaluate("s.csv", "review", thresholds="t.csv", report="r.html")
    (found,) = result.thresholds.to_dicts()
    assert (found["right"], found["wrong"]) == ((index["score"] > 0.45).sum(), (index["score"] <= 0.45).sum())
    assert 0.45 < found["threshold"] < 0.6 and result.metrics["top1"] is None
    assert fastbird.detect("s.csv", threshold="t.csv", merge=False).events["score"].min() >= found["threshold"]
    Path("review/index.csv").unlink()  # as with BirdNET's clips
    assert fastbird.evaluate("s.csv", "review").thresholds.equals(result.thresholds)


def test_each_site_and_day_gives_its_best_until_one_is_right(scored):
    fastbird.detect("s.csv", clips="review", clips_by="site-day")
    assert waiting() == [0.8, 0.82, 0.84, 0.86]
    sort_clips(lambda score: score > 0.83)
    fastbird.detect("s.csv", clips="review", clips_by="site-day")
    assert waiting() == [0.7, 0.72]


def test_the_report_lists_only_what_is_wrong_at_the_threshold(scored):
    truth = pl.DataFrame({"file": "a/20240501_050000.wav", "start": [11.0, 26, 36], "label": "peak"})
    fastbird.evaluate("s.csv", truth.with_columns(end=pl.col("start") + 1), threshold=0.65, report="r.html")
    missed, false_alarms = Path("r.html").read_text().split("<h2>Missed")[1].split("<h2>False alarms")
    assert re.findall(r"<b>peak</b> ([\d.]+)", missed) == ["0.300", "0.600"] and missed.count('class="box"') == 2
    assert re.findall(r"<b>peak</b> ([\d.]+)", false_alarms) == ["0.700"]
    assert "Top-1" not in Path("r.html").read_text()


def test_sorted_clips_train_beside_a_set_and_alone_drop_classes_aloud(shards, run, caplog):
    for name in ("riser/Positive/0.9_1_x_0.0s_5.0s.wav", "hooter/Negative/0.6_1_y_0.0s_5.0s.wav"):
        write_audio(f"review/{name}", tone(5, len(name) * 50, rate=48_000), 48_000)
    job = job_of(shards, extra="review", init=run)
    assert job.classes == run.classes and "Dropping" not in caplog.text
    assert job.sources.pool.sets[1].index.sort("file")["primary", "absent"].rows() == [
        (None, ["hooter"]),
        ("riser", []),
    ]
    Path("review/hooter/Negative").rename("review/hooter/Positive")
    assert job_of(shards, extra="review").identity != job.identity
    job_of(fastbird.shard("review"), init=run)
    assert "Dropping 3 of the 5 classes" in caplog.text


def test_clips_with_no_verdict_teach_nothing(scored):
    fastbird.detect("s.csv", clips="review")
    Path("review/peak").rename("rejected")
    Path("review/peak").mkdir()
    Path("rejected").rename("review/peak/Negatives")
    with pytest.raises(fastbird.FastbirdError, match="named Positive and Negative"):
        fastbird.shard("review")


def test_a_verdict_follows_its_audio_whatever_that_is_called(scored):
    for site in "ab":
        fastbird.predict(f"season/{site}", Peak(), out=f"{site}.csv")
    fastbird.detect("a.csv", threshold=0, clips="review", clips_per_species=6)
    sort_clips(lambda score: score > 0.45)
    assert fastbird.evaluate("s.csv", "review").thresholds.equals(fastbird.evaluate("a.csv", "review").thresholds)
    with pytest.raises(fastbird.FastbirdError, match="no clip of the scored files"):
        fastbird.evaluate("b.csv", "review")


def test_a_reviewers_notes_outlast_the_next_rounds(scored):
    fastbird.detect("s.csv", threshold=0, clips="review", clips_per_species=6)
    noted = pl.read_csv("review/index.csv").with_columns(note=pl.format("{} {}", "file", "start"))
    noted.rename({"site": "SITE"}).write_csv("review/index.csv")
    expected = sorted(noted["file", "start", "note"].rows())
    for count in (11, 2):
        fastbird.detect("s.csv", threshold=0, clips="review", clips_per_species=count)
        index = pl.read_csv("review/index.csv")
        assert index.columns == noted.columns
        assert sorted(index.drop_nulls()["file", "start", "note"].rows()) == expected
