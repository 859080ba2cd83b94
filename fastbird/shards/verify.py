"""`verify`: check a shard set against its checksums."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from fastbird.errors import FastbirdError, some
from fastbird.files.folders import PathLike, StoredFile, file_sha256, inside
from fastbird.options import checks_options
from fastbird.shards.shardset import ShardSet


@checks_options()
def verify(shards: PathLike) -> ShardSet:
    """Read every byte of a shard set. Damage is an error that names the tars and recordings."""
    data = ShardSet(shards, shards.version if isinstance(shards, ShardSet) else None)

    def problem(number: int | None, stored: StoredFile) -> str | None:
        path = inside(data.path, stored.name)
        if file_sha256(path) == stored.sha256:
            return None
        damaged = []
        for recording in data.index["shard"].eq_missing(number).arg_true():
            try:
                deque(data.member(recording), maxlen=0)
            except FastbirdError:
                damaged.append(data.index["file"][recording])
        return f"{path} is damaged" + (f" in {some(damaged)}" if damaged else "")

    tables = filter(None, (data.manifest.frames, data.manifest.spans, data.manifest.verdicts))
    files = [*enumerate(data.manifest.tars), *((None, table) for table in tables)]
    with ThreadPoolExecutor(4) as threads:
        checks = threads.map(lambda file: problem(*file), files)
        problems = [found for found in tqdm(checks, "verify", len(files), unit="file", disable=None) if found]
    if problems:
        raise FastbirdError(f"{'; '.join(problems)}. Copy or shard the set again.")
    return data
