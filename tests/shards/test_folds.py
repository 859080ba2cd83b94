import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from fastbird.shards.folds import with_folds


def folds_of(rows):
    frame = pl.DataFrame(rows, dict.fromkeys(["primary", "source", "audio_hash"], pl.String), orient="row")
    none = pl.lit([], pl.List(pl.String))
    return with_folds(frame.with_columns(secondary=none, absent=none))


@given(
    st.lists(
        st.tuples(st.sampled_from("abcdef"), st.none() | st.sampled_from("pqrstuvw"), st.integers(0, 60).map(str)),
        min_size=1,
    )
)
def test_folds_never_split_a_recordist_or_a_duplicate_and_every_species_can_be_learnt(rows):
    folded = folds_of(rows)
    validating = folded.filter(pl.col("fold") >= 0).drop_nulls("source")
    assert (folded.group_by("audio_hash").agg(pl.col("fold").n_unique())["fold"] == 1).all()
    assert (validating.group_by("source").agg(pl.col("fold").n_unique())["fold"] == 1).all()
    for fold in range(5):
        assert set(folded.filter(pl.col("fold") != fold)["primary"]) == set(folded["primary"])


def test_folds_are_stratified_and_a_confined_species_always_trains():
    rows = [
        (species, None, f"{species}{number}") for species, count in (("a", 50), ("b", 5)) for number in range(count)
    ]
    folded = folds_of([*rows, ("c", "Ann Lee", "c0"), ("c", "ann  lee", "c1")])
    counts = {(species, fold): size for species, fold, size in folded.group_by("primary", "fold").len().rows()}
    assert counts == {("a", fold): 10 for fold in range(5)} | {("b", fold): 1 for fold in range(5)} | {("c", -1): 2}
