"""Frames that wait on disk, in a nameless file which a kill cannot leave behind."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import polars as pl


class Spool:
    def __init__(self, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lasts as long as the spool)
        self._extents: list[tuple[int, int]] = []  # size and offset
        weakref.finalize(self, self._file.close)

    def add(self, frame: pl.DataFrame) -> None:
        offset = self._file.tell()
        self._extents.append((self._file.write(frame.write_ipc(None, compression="lz4").getbuffer()), offset))
        self._file.flush()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return (pl.read_ipc(os.pread(self._file.fileno(), *extent)) for extent in self._extents)
