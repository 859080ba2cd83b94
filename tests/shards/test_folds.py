from pathlib import Path

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

import fastbird
from fastbird.shards.folds import with_folds
from tests.helpers import tone, write_audio

COLUMNS = dict.fromkeys(["file", "primary", "source", "site", "catalogue", "audio_hash"], pl.String)
COLUMNS |= dict.fromkeys(["secondary", "absent"], pl.List(pl.String))


def folds_of(rows):
    rows = [
        {"file": f"{at}.wav", "audio_hash": str(at), "secondary": [], "absent": []} | row for at, row in enumerate(rows)
    ]
    return with_folds(pl.DataFrame(rows, COLUMNS))


species = st.sampled_from("abcdef")
recordings = st.fixed_dictionaries(
    {"primary": st.none() | species, "secondary": st.lists(species, max_size=2)},
    optional={
        "source": st.sampled_from("pqrstuvw"),
        "site": st.sampled_from("ABCDEFGH"),
        "audio_hash": st.integers(0, 60).map(str),
        "file": st.integers(1, 30).map("XC{}.ogg".format),
    },
)


@given(st.lists(recordings, min_size=1))
def test_no_recordist_site_or_recording_both_trains_and_validates_and_every_class_trains(rows):
    folded = folds_of(rows)
    for column in ("source", "site", "audio_hash", "file"):
        assert (folded.drop_nulls(column).group_by(column).agg(pl.col("fold").n_unique())["fold"] == 1).all()

    def classes(recordings):
        return {label for row in recordings.to_dicts() for label in (row["primary"], *row["secondary"]) if label}

    for fold in range(5):
        assert classes(folded.filter(pl.col("fold") != fold)) == classes(folded)


def test_folds_are_stratified_and_a_confined_species_always_trains():
    rows = [{"primary": "a"}] * 50 + [{"primary": "b"}] * 5
    folded = folds_of([*rows, {"primary": "c", "source": "Ann Lee"}, {"primary": "c", "source": "ann  lee"}])
    counts = {(species, fold): size for species, fold, size in folded.group_by("primary", "fold").len().rows()}
    assert counts == {("a", fold): 10 for fold in range(5)} | {("b", fold): 1 for fold in range(5)} | {("c", -1): 2}


def test_clips_share_a_fold_with_their_source():
    files = [f"0.900_{number}_night{number % 6}_0.0s_5.0s.wav" for number in range(30)] + ["night0.wav"]
    folded = folds_of([{"primary": "a", "file": file} for file in files])
    nights = folded.group_by(pl.col("file").str.extract(r"(night\d)")).agg(pl.col("fold").n_unique())
    assert nights["fold"].to_list() == [1] * 6 and folded["fold"].n_unique() == 5


def test_a_site_column_keeps_its_recordings_together_by_default():
    for number in range(20):
        write_audio(f"audio/{number}.wav", tone(0.1, 500 + number))
    Path("t.csv").write_text("file,label,Site\n" + "".join(f"{at}.wav,owl,s{at // 4}\n" for at in range(20)))
    index = fastbird.shard("audio", metadata="t.csv", workers=1).index
    assert index["site", "fold"].n_unique() == index["fold"].n_unique() == 5


def test_recordists_of_timed_labels_and_sites_of_clips_keep_together():
    for number in range(20):
        write_audio(f"audio/{number}.wav", tone(0.1, 500 + number))
        write_audio(f"clips/owl/0.900_1_s{number // 4}__{number}_0.0s_5.0s.wav", tone(0.1, 500 + number))
    rows = "".join(f"{at}.wav,0,0.1,owl,p{at // 4}\n" for at in range(20))
    Path("t.csv").write_text("file,start,end,label,recordist\n" + rows)
    for data in (fastbird.shard("audio", labels="t.csv", workers=1), fastbird.shard("clips", workers=1)):
        assert data.index["group"].n_unique() == data.index["fold"].n_unique() == 5
