"""Folds that are stratified by class, never split a group, and leave every class something to train on.

A group is all that shares a recordist, a site, or a recording: the same samples, catalogue number or clipped source.
"""

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fastbird.labels.recordings import origins
from fastbird.limits import FOLDS
from fastbird.shards.shardset import ALWAYS_TRAIN

_FREE = -2  # a group that has no fold yet


def with_folds(recordings: pl.DataFrame, earlier: np.ndarray | None = None) -> pl.DataFrame:
    """Add `group` and `fold` to a shard set's index. The groups of its first rows keep their `earlier` folds."""
    recordings = recordings.with_columns(group=pl.Series(_groups(recordings), dtype=pl.Int32))
    strata = _strata(recordings)
    folds = _fixed_folds(recordings["group"], np.zeros(0, np.int8) if earlier is None else earlier)
    # The only group that has a class must train, so it takes no place in a fold.
    sole_groups = strata.filter("must_train", pl.col("group").n_unique().over("stratum") == 1)["group"]
    folds[np.isin(np.arange(len(folds)), sole_groups) & (folds == _FREE)] = ALWAYS_TRAIN
    free = strata.filter(folds[strata["group"].to_numpy()] != ALWAYS_TRAIN)
    if free.height:
        groups = free["group"].unique().sort().to_numpy()
        folds[groups] = _stratify(_numbered(free["group"]), _numbered(free["stratum"]), folds[groups])
    recordings = recordings.with_columns(fold=folds[recordings["group"].to_numpy()])
    return recordings.with_columns(fold=sound_folds(recordings))


def _fixed_folds(groups: pl.Series, earlier: np.ndarray) -> np.ndarray:
    """By group. Where a new recording joins the groups of two folds, neither can validate without a leak."""
    old = pl.DataFrame({"group": groups[: len(earlier)], "fold": earlier}).group_by("group")
    one_fold = pl.when(pl.col("fold").n_unique() == 1).then(pl.first("fold")).otherwise(ALWAYS_TRAIN)
    rows = old.agg(fold=one_fold)
    folds = np.full(groups.n_unique(), _FREE, np.int8)
    folds[rows["group"].to_numpy()] = rows["fold"].to_numpy()
    return folds


def sound_folds(index: pl.DataFrame) -> np.ndarray:
    """The index's folds, but a group always trains if it lies in several, or if a class would else have no fold to.

    Sets of format 1 need this on opening.
    """
    is_split = pl.col("fold").n_unique().over("group") > 1
    index = index.with_columns(fold=pl.when(is_split).then(ALWAYS_TRAIN).otherwise("fold"))
    lies_in_one_fold = (pl.col("fold").n_unique().over("stratum") == 1) & (pl.col("fold") != ALWAYS_TRAIN)
    confined = _strata(index.with_columns(size=pl.len().over("group"))).filter("must_train", lies_in_one_fold)
    smallest_groups = confined.sort("size", "group").unique("stratum", keep="first")["group"]
    must_train = index["group"].is_in(smallest_groups.implode()).to_numpy()
    return np.where(must_train, ALWAYS_TRAIN, index["fold"].to_numpy()).astype(np.int8)


def _strata(recordings: pl.DataFrame) -> pl.DataFrame:
    """A row for each recording and stratum: a class that it teaches, `-class` that it lacks, or "" for neither."""
    primaries = recordings["primary"].drop_nulls().unique().to_list()
    # A secondary label counts for a class that has no recordings of its own.
    secondary = pl.col("secondary").list.eval(pl.element().filter(~pl.element().is_in(primaries)))
    absent = pl.col("absent").list.eval("-" + pl.element())
    strata = pl.concat_list("primary", secondary, absent).list.drop_nulls()
    rows = recordings.with_columns(stratum=pl.when(strata.list.len() > 0).then(strata).otherwise([""]))
    # With timed labels, every recording has gaps to learn from, so those without labels are not needed.
    must_train = (pl.col("stratum") != "") | bool(primaries)
    return rows.explode("stratum").with_columns(must_train=must_train)


def _numbered(values: pl.Series) -> np.ndarray:
    return values.rank("dense").to_numpy().astype(np.int64) - 1


def _groups(recordings: pl.DataFrame) -> np.ndarray:
    """Each recording's group: its connected part, in the graph of recordings and the values that they share."""
    people_and_places = recordings.select(pl.col("source", "site").str.to_lowercase().str.replace_all(r"\s+", " "))
    links = origins(recordings).hstack(people_and_places)
    audio = _numbered(recordings["audio_hash"])
    edges = links.with_columns(audio=audio).unpivot(index="audio").drop_nulls()
    shared_values = len(audio) + _numbered(edges["variable"] + ":" + edges["value"])
    nodes = shared_values.max() + 1
    graph = coo_array((np.ones(edges.height), (edges["audio"].to_numpy(), shared_values)), shape=(nodes, nodes))
    _, parts = connected_components(graph, directed=False)
    return _numbered(pl.Series(parts[audio]))


def _stratify(groups: np.ndarray, strata: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Each group's fold. After the `fixed`, the weightiest go first, each to the fold with least of its strata."""
    counts = coo_array((np.ones(len(groups)), (groups, strata))).tocsr()  # [groups, strata]
    shares = counts.data / np.bincount(strata)[counts.indices]  # of its stratum, for each entry
    weights = np.add.reduceat(shares**2, counts.indptr[:-1])
    share_held = np.zeros((FOLDS, counts.shape[1]))
    fold_sizes = np.zeros(FOLDS)
    folds = np.empty(counts.shape[0], np.int8)
    for group in np.lexsort((-weights, fixed == _FREE)):
        entries = slice(counts.indptr[group], counts.indptr[group + 1])
        its_strata = counts.indices[entries]
        overlap = (share_held[:, its_strata] * shares[entries]).sum(axis=1).round(12)  # [folds]
        best = np.lexsort((fold_sizes, overlap))[0]  # the least overlap, then the smallest
        fold = best if fixed[group] == _FREE else fixed[group]
        folds[group] = fold
        share_held[fold, its_strata] += shares[entries]
        fold_sizes[fold] += counts.data[entries].sum()
    return folds
