"""What each crop is told about itself, and where the plan puts it."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fastbird
from fastbird import FastbirdError
from fastbird.feed.plan import crops_at
from fastbird.shards.side_tables import SideTable
from tests.helpers import RATE, job_of, tone, write_audio


@pytest.fixture
def focal():
    """a.wav holds an owl, and a wren as its secondary label."""
    for number, name in enumerate("abc"):
        write_audio(f"focal/{name}.wav", tone(20, 500 + 100 * number))
    Path("focal.csv").write_text(
        "filename,primary_label,secondary_labels\na.wav,owl,['wren']\nb.wav,wren,\nc.wav,nocall,\n"
    )
    Path("taxonomy.csv").write_text("primary_label,common_name\nowl,Tawny Owl\nwren,Eurasian Wren\n")
    return fastbird.shard("focal")


def labels_at(job, *places):
    pool = job.sources.pool
    rows = np.array([pool.index["file"].index_of(file) for file, _ in places])
    starts = np.array([round(second * RATE) for _, second in places])
    return job.sources.targets()(crops_at(rows, starts, pool.samples, 5 * RATE))


def write_table(data, name, rows, *columns, learnt=()):
    SideTable.write(data, name, [pl.DataFrame(rows, ["file", "start", "end", *columns], orient="row")], "test", learnt)


def test_class_secondary_and_call_weights_multiply(focal):
    write_table(focal, "calls", [("a.wav", 0.0, 5.0, 1.0), ("a.wav", 5.0, 10.0, 0.5), ("c.wav", 0.0, 5.0, 0.0)], "call")
    settings = {
        "scored": ["owl"],
        "scored_weight": 1.5,
        "secondary": 0.9,
        "secondary_weight": 0.3,
        "call_weights": True,
    }
    found = labels_at(job_of(focal, {"targets": settings | {"mixable": "single-species"}}), ("a.wav", 2), ("c.wav", 0))
    np.testing.assert_allclose(found.targets, [[1, 0.9], [0, 0]])
    np.testing.assert_allclose(found.weights, [[1.5 * 0.8, 0.3 * 0.8], [1.5, 1]], rtol=1e-6)
    assert found.mixable.tolist() == [False, True]


def test_frame_scores_decide_which_crops_keep_a_secondary_label(focal):
    write_table(
        focal, "frames", [("a.wav", 6.0, 6.5, "wren", 0.9), ("a.wav", 12.0, 12.5, "wren", 0.1)], "label", "score"
    )
    found = labels_at(job_of(focal, {"targets.secondary_threshold": 0.3}), ("a.wav", 1), ("a.wav", 2), ("a.wav", 10))
    assert found.targets.tolist() == [[1, 0], [1, 1], [1, 0]]


def test_a_detector_has_one_class(focal):
    job = job_of(focal, {"targets.classes": "any-call"})
    assert job.classes == ["call"]
    assert labels_at(job, ("a.wav", 0), ("b.wav", 0), ("c.wav", 0)).targets.tolist() == [[1], [1], [0]]


@pytest.mark.parametrize("gaps", ["absent", "unchecked"])
def test_an_extra_timed_set_gives_each_crop_the_labels_that_it_overlaps(focal, gaps):
    write_audio("site/audio/long.wav", tone(60))
    Path("site/long.txt").write_text("6\t7\twren\n")
    timed = fastbird.shard("site/audio", labels="site/long.txt", gaps=gaps)
    job = job_of(focal, {"targets.extra_weight": 0.1}, extra=timed)
    found = labels_at(job, ("long.wav", 1), ("long.wav", 1.5), ("long.wav", 7), ("b.wav", 0))
    assert found.targets.tolist() == [[0, 0], [0, 1], [0, 0], [0, 1]]
    in_a_gap = [0, 0.1 if gaps == "absent" else 0]  # nobody listened for owls there
    np.testing.assert_allclose(found.weights, [in_a_gap, [0, 0.1], in_a_gap, [1, 1]])
    crops = [job.plan.crops(step) for step in range(40)]
    starts = np.concatenate([drawn.start[drawn.recording == 3] for drawn in crops]) / RATE
    holds_the_call = (starts >= 2) & (starts <= 6)
    assert (starts == 6).all() if gaps == "unchecked" else 0.45 < holds_the_call.mean() < 0.7


def test_birdnets_results_teach_through_the_taxonomy_on_aligned_crops(focal):
    Path("results").mkdir()
    header = "Start (s),End (s),Scientific name,Common name,Confidence,File\n"
    rows = "6.0,9.0,Troglodytes t.,Eurasian Wren,0.5,C:\\x\\a.wav\n6.0,9.0,Canis,Dog,0.9,C:\\x\\a.wav\n"
    Path("results/a.BirdNET.results.csv").write_text(header + rows)
    Path("results/c.BirdNET.results.csv").write_text(header)
    table = fastbird.annotate(focal, source="results").read()
    assert table.columns == ["file", "start", "end", "wren"] and table["wren"].sum() == 0.5
    job = job_of(focal, {"targets.soft": 0.5})
    found = labels_at(job, ("a.wav", 5), ("a.wav", 8), ("b.wav", 0))
    assert found.targets.tolist() == [[1, 0.75], [1, 0.5], [0, 1]]
    crops, taught = job.plan.crops(0), job.sources.pool.index["file"].to_numpy() != "b.wav"
    assert set(crops.start[taught[crops.recording]] / RATE) <= {0, 2, 5, 8, 11, 14, 15}


def test_embeddings_come_from_the_nearest_window(focal):
    rows = [("a.wav", 0.0, 5.0, [1.0, 2.0]), ("a.wav", 5.0, 10.0, [3.0, 4.0])]
    pl.DataFrame(rows, ["file", "start", "end", "embedding"], orient="row").write_parquet("e.parquet")
    assert fastbird.annotate(focal, source="e.parquet").name == "embeddings"
    found = labels_at(
        job_of(focal, recipe="outside-embeddings"), ("a.wav", 2), ("a.wav", 3), ("b.wav", 0), ("b.wav", 0)
    )
    assert found.embedding.tolist() == [[1, 2], [3, 4], [0, 0], [0, 0]]
    assert found.mixable.tolist() == [False, False, True, True]


def test_unlabelled_rows_weigh_nothing_and_lie_in_every_micro_batch(shards, soundscapes):
    job = job_of(shards, {"batch_size": 16}, recipe="cad", unlabelled=soundscapes)
    assert job.steps == -(-2 * 20 // 8)
    batch = next(fastbird.batches(shards, recipe=job.recipe, unlabelled=soundscapes))
    for part in batch.split(2):
        assert part.domain.tolist() == [0] * 4 + [1] * 4
        assert part.weights.sum(1).tolist() == [5] * 4 + [0] * 4


def test_what_a_side_tables_model_learnt_stays_out_of_validation(own_shards):
    held_out = own_shards.index.filter(fold=0)
    write_table(own_shards, "calls", [(held_out["file"][0], 0.0, 1.0, 1.0)], "call", learnt=held_out["audio_hash"][:2])
    job = job_of(own_shards, {"targets.call_weights": True})
    assert (job.leaked, len(job.validation)) == (2, held_out.height - 2)


def test_a_recording_that_is_also_a_pseudo_labelled_soundscape_does_not_validate(corpus, shards, model):
    file = shards.index.filter(fold=0)["file"][0]
    Path("field").mkdir()
    Path("field/renamed.wav").write_bytes((corpus / "train_audio" / file).read_bytes())
    fastbird.annotate(field := fastbird.shard("field", unlabelled=True), model=model)
    job = job_of(shards, recipe="noisy-student", unlabelled=field)
    assert job.leaked == 1 and file not in shards.index["file"].gather(job.validation)
    batch = next(fastbird.batches(shards, recipe=job.recipe, unlabelled=field))
    scores = fastbird.predict("field", model).scores[model.classes].to_numpy()
    assert np.abs(batch.soundscapes.targets.numpy()[:, None] - [*scores, scores.max(0)]).max(2).min(1).max() < 1e-3


def test_a_side_table_of_other_recordings_is_refused(focal, own_shards):
    write_table(focal, "calls", [("a.wav", 0.0, 5.0, 1.0)], "call")
    (focal.path / "calls.parquet").rename(own_shards.path / "calls.parquet")
    with pytest.raises(FastbirdError, match="other recordings"):
        job_of(own_shards, {"targets.call_weights": True})
