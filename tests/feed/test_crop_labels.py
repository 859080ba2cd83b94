import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastbird
from fastbird.feed.plan import crops_at
from tests.helpers import RATE, job_of, tone, train, write_audio


def timed_set(rows, files=("a.wav",), seconds=40, **options):
    shutil.rmtree("shards", ignore_errors=True)
    for number, file in enumerate(files):
        write_audio(f"audio/{file}", tone(seconds, 500 + 100 * number))
    pl.DataFrame(rows, ["file", "start", "end", "label"], orient="row").write_csv("t.csv")
    return fastbird.shard("audio", labels="t.csv", workers=1, **options)


def labels_of(job, files, start=0):
    recordings = np.array([job.sources.pool.index["file"].index_of(file) for file in files])
    starts = np.full(len(files), start * RATE)
    return job.sources.targets()(crops_at(recordings, starts, job.sources.pool.samples, 5 * RATE))


stretches = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 10)), min_size=1, max_size=5)


@settings(max_examples=15)
@given(stretches)
def test_unchecked_audio_reaches_no_crop(checked):
    rows = [("a.wav", start, start + length, "owl") for start, length in checked]
    job = job_of(timed_set(rows, gaps="unchecked"), fold=None)
    seconds = {second for start, length in checked for second in range(start, start + length)}
    for crops in map(job.plan.crops, range(5)):
        for start, length in zip(crops.start, crops.length, strict=True):
            assert set(range(start // RATE, -(-(start + length) // RATE))) <= seconds


def test_a_box_with_no_label_does_not_train_as_no_bird():
    job = job_of(timed_set([("a.wav", 1, 2, "owl"), ("a.wav", 11, 12, None)]), fold=None)
    assert [labels_of(job, ["a.wav"], start).weights.item() for start in (0, 10, 20)] == [1, 0, 1]


def test_a_window_that_is_confirmed_for_two_species_trains_neither_against_the_other():
    for species, name in (("owl", "0.900_1"), ("wren", "0.700_1")):
        write_audio(f"review/{species}/Positive/{name}_night_0.0s_5.0s.wav", tone(5))
    job = job_of(fastbird.shard("review", workers=1), fold=None)
    found = labels_of(job, job.data.index["file"].sort())
    assert (found.targets == np.eye(2)).all() and (found.weights == np.eye(2)).all()


def test_the_classes_that_a_focal_extra_set_lacks_are_absent_from_it():
    for number, file in enumerate(["main/owl/a.wav", "main/wren/b.wav", "extra/owl/c.wav"]):
        write_audio(file, tone(5, 500 + number))
    main, extra = (fastbird.shard(name, workers=1) for name in ("main", "extra"))
    found = labels_of(job_of(main, extra=extra), ["owl/c.wav"])
    assert found.targets.tolist() == [[1, 0]] and found.weights.all()


def test_negatives_of_one_species_validate_for_that_species_alone():
    for number in range(30):
        write_audio(f"clips/{['owl', 'wren', '-owl'][number % 3]}/{number}.wav", tone(1, 500 + number))
    run = train(fastbird.shard("clips", workers=1), epochs=1)
    labels = pl.read_csv(run.path / "oof-labels.csv").filter(pl.col("file").str.starts_with("'-owl"))
    assert labels["label", "absent"].rows() == [(None, "owl")] * 2
    assert fastbird.evaluate(run.out_of_fold, run.path / "oof-labels.csv").metrics["cmap"] == pytest.approx(
        run.metrics["cmap"][-1]
    )


@settings(max_examples=4)
@given(stretches, st.sampled_from(["absent", "unchecked"]))
def test_out_of_fold_rows_hold_no_moment_twice(calls, gaps):
    files = [f"{number}.wav" for number in range(5)]
    rows = [(file, start, start + length, "owl") for file in files for start, length in [*calls, (0, 1)]]
    rows += [(file, 35, 40, "nocall") for file in files]
    shutil.rmtree(Path("run"), ignore_errors=True)
    held_out = train(timed_set(rows, files, gaps=gaps), epochs=1, out="run").out_of_fold.sort("start")
    assert held_out["file"].n_unique() == 1
    assert (held_out["start"][1:] >= held_out["end"][:-1]).all()
