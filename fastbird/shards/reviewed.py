"""A folder of sorted clips as a shard set that fits another, so that `train --extra` can take it directly."""

import hashlib
from pathlib import Path

import filelock
import polars as pl

from fastbird.files.finding import AUDIO_SUFFIXES, find_files
from fastbird.files.tables import write_table
from fastbird.labels.recordings import safe_name
from fastbird.shards.shard import shard
from fastbird.shards.shardset import ShardSet

_CACHE = ".fastbird-shards"


def shard_review(folder: Path, like: ShardSet) -> ShardSet:
    """The set is hidden in the folder, and is made anew when clips have been moved."""
    stored_as = like.manifest.codec, like.manifest.sample_rate
    clips = [(name, path.stat().st_size) for name, path in find_files(folder, AUDIO_SUFFIXES).items()]
    cache = folder / _CACHE
    out = cache / hashlib.sha256(ascii((clips, like.classes, stored_as)).encode()).hexdigest()[:16]
    cache.mkdir(exist_ok=True)
    with filelock.FileLock(cache / "lock"):  # for which the other ranks wait
        # A folder's name may not be its class's, which can hold any character.
        names = {"label": like.classes, "common_name": [safe_name(name) for name in like.classes]}
        write_table(pl.DataFrame(names), cache / "classes.csv")
        return shard(folder, out=out, classes=cache / "classes.csv", codec=stored_as[0], sample_rate=stored_as[1])
