"""Folds that are stratified by species and never split a source (a recordist, a site) or a duplicate."""

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fastbird.limits import FOLDS
from fastbird.shards.shardset import ALWAYS_TRAIN


def with_folds(recordings: pl.DataFrame) -> pl.DataFrame:
    """Add `group` and `fold` to a frame of primary, secondary, absent, source and audio_hash."""
    focal = pl.when(pl.col("primary").is_not_null()).then(pl.concat_list("primary"))
    strata = focal.otherwise(pl.concat_list("secondary", pl.col("absent").list.eval("-" + pl.element())))
    groups = _groups(recordings)
    pairs = recordings.select("audio_hash", stratum=pl.when(strata.list.len() > 0).then(strata).otherwise([""]))
    pairs = pairs.with_row_index("row").explode("stratum")
    folds = _spread(groups[pairs["row"].to_numpy()], _numbered(pairs["stratum"]))[groups]
    # Holding out a species that lies in one fold would leave nothing to learn it from.
    confined = (
        pairs.with_columns(fold=folds[pairs["row"].to_numpy()])
        .with_columns(alone=pl.col("fold").n_unique().over("stratum") == 1)
        .filter(pl.col("alone").all().over("row"))["audio_hash"]
    )
    folds[recordings["audio_hash"].is_in(confined.implode()).to_numpy()] = ALWAYS_TRAIN
    return recordings.with_columns(pl.Series("group", groups, pl.Int32), pl.Series("fold", folds, pl.Int8))


def _numbered(values: pl.Series) -> np.ndarray:
    return values.rank("dense").to_numpy().astype(np.int64) - 1


def _groups(recordings: pl.DataFrame) -> np.ndarray:
    """Recordings are linked by a shared source or identical audio."""
    audio = _numbered(recordings["audio_hash"])
    names = recordings["source"].str.to_lowercase().str.replace_all(r"\s+", " ")
    source = len(audio) + _numbered(names.fill_null(recordings["audio_hash"]))
    links = coo_array((np.ones(len(audio)), (audio, source)), shape=(2 * len(audio),) * 2)
    return _numbered(pl.Series(connected_components(links, directed=False)[1][audio]))


def _spread(groups: np.ndarray, species: np.ndarray) -> np.ndarray:
    """Each group's fold. The weightiest go first, each to the fold that holds least of its species."""
    counts = coo_array((np.ones(len(groups)), (groups, species))).tocsr()  # [groups, species]
    shares = counts.data / np.bincount(species)[counts.indices]
    held = np.zeros((FOLDS, counts.shape[1]))
    sizes = np.zeros(FOLDS)
    folds = np.empty(counts.shape[0], np.int8)
    for group in np.argsort(-np.add.reduceat(shares**2, counts.indptr[:-1]), kind="stable"):
        entries = slice(counts.indptr[group], counts.indptr[group + 1])
        present = counts.indices[entries]
        share = shares[entries]
        folds[group] = fold = np.lexsort((sizes, (held[:, present] * share).sum(axis=1).round(12)))[0]
        held[fold, present] += share
        sizes[fold] += counts.data[entries].sum()
    return folds
