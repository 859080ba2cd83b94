"""Folds that are stratified by species and never split a recordist or a duplicate."""

import numpy as np
import polars as pl
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fastbird.shards.shardset import ALWAYS_TRAIN, FOLDS


def with_folds(recordings: pl.DataFrame) -> pl.DataFrame:
    """Add `group` and `fold` to a frame of primary, author and audio_hash."""
    groups, species = _groups(recordings), _numbered(recordings["primary"])
    folds = _spread(groups, species)[groups]
    # Holding out a species that lies in one fold would leave nothing to learn it from.
    confined = pl.col("fold").n_unique().over("primary") == 1
    return (
        recordings.with_columns(pl.Series("group", groups, pl.Int32), pl.Series("fold", folds, pl.Int8))
        .with_columns(confined=confined)
        .with_columns(
            fold=pl.when(pl.col("confined").any().over("audio_hash")).then(ALWAYS_TRAIN).otherwise("fold")
        )
        .drop("confined")
    )


def _numbered(values: pl.Series) -> np.ndarray:
    return values.rank("dense").to_numpy().astype(np.int64) - 1


def _groups(recordings: pl.DataFrame) -> np.ndarray:
    """Recordings are linked by a shared recordist or identical audio."""
    audio = _numbered(recordings["audio_hash"])
    author = recordings["author"].str.to_lowercase().str.replace_all(r"\s+", " ")
    recordist = len(audio) + _numbered(author.fill_null(recordings["audio_hash"]))
    links = coo_array((np.ones(len(audio)), (audio, recordist)), shape=(2 * len(audio),) * 2)
    return _numbered(pl.Series(connected_components(links, directed=False)[1][audio]))


def _spread(groups: np.ndarray, species: np.ndarray) -> np.ndarray:
    """Each group's fold. The weightiest go first, each to the fold that holds least of its species."""
    counts = coo_array((np.ones(len(groups)), (groups, species))).tocsr()  # [groups, species]
    shares = counts.data / np.bincount(species)[counts.indices]
    held, sizes = np.zeros((FOLDS, counts.shape[1])), np.zeros(FOLDS)
    folds = np.empty(counts.shape[0], np.int8)
    for group in np.argsort(-np.add.reduceat(shares**2, counts.indptr[:-1]), kind="stable"):
        entries = slice(counts.indptr[group], counts.indptr[group + 1])
        present, share = counts.indices[entries], shares[entries]
        folds[group] = fold = np.lexsort((sizes, (held[:, present] * share).sum(axis=1).round(12)))[0]
        held[fold, present] += share
        sizes[fold] += counts.data[entries].sum()
    return folds
