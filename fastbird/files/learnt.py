"""The list of the audio that a model learnt from, which runs, models and scores tables all carry."""

from collections.abc import Iterable
from pathlib import Path

from fastbird.files.folders import write_bytes

LEARNT = "learnt.txt"  # in a run or a model


def path_beside(table: Path) -> Path:
    """Where `predict` puts the list for a table of scores or embeddings."""
    return table.with_name(f".{table.name}.fastbird.learnt")


def write_learnt(path: Path, learnt: Iterable[str]) -> None:
    write_bytes(path, "".join(f"{entry}\n" for entry in sorted(learnt)).encode())


def parse_learnt(content: bytes) -> frozenset[str]:
    return frozenset(content.decode().split())
