"""An outside teacher's results, matched to a shard set's recordings and classes."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.labels import birdnet
from fastbird.labels.matching import match_files
from fastbird.labels.taxonomy import Names
from fastbird.scores import KEY_COLUMNS, checked_times, classes_of, read_parquet, read_scores
from fastbird.shards.shardset import ShardSet
from fastbird.shards.side_tables import TableName

log = logging.getLogger(__name__)


def read_outside(path: Path, data: ShardSet) -> tuple[TableName, pl.DataFrame]:
    names = Names(data.manifest.taxonomy)
    if birdnet.is_results(path):
        results = birdnet.read_results(path, names)
        found = _files(results.files, data, path)
        detections = results.spans.with_columns(pl.col("file").replace_strict(found, default=None)).drop_nulls("file")
        rows = data.index.filter(pl.col("file").is_in(list(found.values())))
        seconds = dict(zip(rows["file"], rows["samples"] / data.manifest.sample_rate, strict=True))
        labels = detections["label"].unique().sort().to_list()
        return "scores", birdnet.as_scores(detections, seconds, list(_classes(labels, data, names, path).values()))
    name: TableName = "scores"
    if path.suffix.lower() == ".parquet" and "embedding" in (table := read_parquet(path)).columns:
        name, table = "embeddings", _embeddings(table, path)
    else:
        table = read_scores(path)
        columns = _classes(classes_of(table), data, names, path)
        table = table.select(*KEY_COLUMNS, *(table[given].alias(ours) for given, ours in columns.items()))
    found = _files(table["file"].unique(), data, path)
    return name, table.with_columns(pl.col("file").replace_strict(found, default=None)).drop_nulls("file")


def _files(written: Iterable[str], data: ShardSet, path: Path) -> dict[str, str]:
    found = {name: file for name, file in match_files(written, data.index["file"], str(path)).items() if file}
    if not found:
        raise FastbirdError(f"{path} names none of the recordings of {data.path}, such as {data.index['file'][0]}.")
    if missing := sorted(set(data.index["file"]) - set(found.values())):
        log.warning("%d recordings are not in %s, and have no teacher: %s", len(missing), path, some(missing))
    return found


def _classes(given: list[str], data: ShardSet, names: Names, path: Path) -> dict[str, str]:
    """The teacher's names that are classes, with ours. An unlabelled set has none, and keeps them all."""
    found = {name: ours for name in given if (ours := names.find(name) if data.classes else name)}
    if not found:
        raise FastbirdError(
            f"None of the names in {path} ({some(given)}) is a class. Shard with --taxonomy, so that names map."
        )
    if len(set(found.values())) < len(found):
        raise FastbirdError(f"{path} has two names for one class. Keep one.")
    return found


def _embeddings(table: pl.DataFrame, path: Path) -> pl.DataFrame:
    try:
        vectors = table["embedding"].cast(pl.List(pl.Float32))
        vectors = vectors.list.to_array(len(vectors[0]))
        table = table.select(*KEY_COLUMNS, vectors)
    except (pl.exceptions.PolarsError, IndexError, TypeError):
        raise FastbirdError(f"{path} needs file, start, end and embedding, a list of numbers of one length.") from None
    if not np.isfinite(vectors.to_numpy()).all():
        raise FastbirdError(f"{path} has embeddings that are missing or not finite.")
    return checked_times(table, str(path))
