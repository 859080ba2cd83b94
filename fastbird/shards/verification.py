"""`verify`: check a shard set against its checksums."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import polars as pl
from tqdm import tqdm

from fastbird.errors import FastbirdError, some
from fastbird.folders import PathLike, StoredFile, file_sha256
from fastbird.shards.shardset import ShardSet


def verify(shards: PathLike) -> ShardSet:
    """Read every byte of a shard set. Damage is an error that names the tars and recordings."""
    data = ShardSet(shards)

    def problem(number: int | None, stored: StoredFile) -> str | None:
        path = data.path / stored.name
        if file_sha256(path) == stored.sha256:
            return None
        members = data.index.filter(pl.col("shard").eq_missing(number))["file", "offset", "size", "sha256"]
        damaged = []
        with path.open("rb") as tar:
            for file, offset, size, expected in members.rows():
                tar.seek(offset)
                if hashlib.sha256(tar.read(size)).hexdigest() != expected:
                    damaged.append(file)
        return f"{path} is damaged" + (f" in {some(damaged)}" if damaged else "")

    files = [*enumerate(data.manifest.tars), (None, data.manifest.frames)]
    with ThreadPoolExecutor(4) as threads:
        checks = threads.map(lambda file: problem(*file), files)
        problems = [found for found in tqdm(checks, "verify", len(files), unit="file", disable=None) if found]
    if problems:
        raise FastbirdError(f"{'; '.join(problems)}. Copy or shard the set again.")
    return data
