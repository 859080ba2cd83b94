"""Side tables: what a model made of a shard set's recordings, kept beside the tars or apart. Audio is never rewritten.

Each is one Parquet file with the columns file, start and end, and a description in its metadata.
"""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import polars as pl
from pydantic import ValidationError

from fastbird.errors import FastbirdError
from fastbird.files.folders import PathLike, Record, file_sha256, inside
from fastbird.files.outputs import writing
from fastbird.files.scores import write_parts
from fastbird.shards.shardset import ShardSet

# calls: `call`. frames: `label` and `score`, for secondary labels. scores: each class. embeddings: `embedding`.
TableName = Literal["calls", "frames", "scores", "embeddings"]

_FORMAT_VERSION = 1
_HOW = {
    "calls": "--model <a run of nocall> --table calls",
    "frames": "--model <a run of sed> --table frames",
    "scores": "--model RUN_OR_MODEL, or with --from FILE",
    "embeddings": "--from FILE",
}


class Description(Record):
    data: str  # the shard set's fingerprint
    source: str
    learnt: list[str]  # audio hashes of the recordings that its model learnt from


class SideTable:
    def __init__(self, data: ShardSet, name: TableName, folder: PathLike | None = None) -> None:
        """The set's table of this name: in `folder` if that has one, or else in the set."""
        self.name = name
        self.path = _path(data, name, folder) if _path(data, name, folder).exists() else _path(data, name)
        remedy = f"Run `fastbird annotate {data.path} {_HOW[name]}`."
        if not self.path.exists():
            raise FastbirdError(f"This recipe needs the {name} table of {data.path}. {remedy}")
        try:
            with inside(self.path.parent, self.path.name).open("rb") as file:
                metadata = pl.read_parquet_metadata(file)
            if int(metadata["format_version"]) > _FORMAT_VERSION:
                raise FastbirdError(f"{self.path} has a newer format version. Upgrade fastbird.")
            self.description = Description.model_validate_json(metadata["description"])
        except (pl.exceptions.PolarsError, KeyError, ValueError, ValidationError) as error:
            raise FastbirdError(f"{self.path} is damaged. Delete it. {remedy}") from error
        if self.description.data != data.fingerprint:
            raise FastbirdError(f"{self.path} was made for other recordings. {remedy}")

    @classmethod
    def write(
        cls,
        data: ShardSet,
        name: TableName,
        parts: Iterable[pl.DataFrame],
        source: str,
        learnt: Iterable[str],
        folder: PathLike | None = None,
    ) -> "SideTable":
        description = Description(data=data.fingerprint, source=source, learnt=sorted(learnt))
        metadata = {"format_version": str(_FORMAT_VERSION), "description": description.model_dump_json()}
        with writing(_path(data, name, folder)) as scratch:
            write_parts(parts, scratch, ".parquet", metadata)
        return cls(data, name, folder)

    def __repr__(self) -> str:
        return f"SideTable({str(self.path)!r})"

    def read(self) -> pl.DataFrame:
        return pl.read_parquet(self.path, glob=False)

    @cached_property
    def sha256(self) -> str:
        return file_sha256(self.path)

    def summary(self) -> dict[str, Any]:
        counts = pl.scan_parquet(self.path, glob=False).select(rows=pl.len(), recordings=pl.col("file").n_unique())
        return {"path": str(self.path), "table": self.name} | counts.collect().row(0, named=True)


def _path(data: ShardSet, name: str, folder: PathLike | None = None) -> Path:
    """Outside its set, a table's name says which set it is of."""
    return Path(folder) / f"{name}-{data.fingerprint[:8]}.parquet" if folder else data.path / f"{name}.parquet"
