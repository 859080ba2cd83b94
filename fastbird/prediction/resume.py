"""Each finished file's scores, kept in SQLite until all are done, so that a killed `predict` carries on."""

import io
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from fastbird.errors import FastbirdError
from fastbird.prediction.predictor import Outcome, Scored

_SECONDS_BETWEEN_COMMITS = 1.0
_ROWS_A_PIECE = 2048
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (file PRIMARY KEY, status, seconds, problem, stamp);
CREATE TABLE IF NOT EXISTS pieces (file, first, content);
CREATE INDEX IF NOT EXISTS by_file ON pieces (file, first);
"""


class Progress:
    """The finished files. A stamp stands for a file's state and all settings, so only the same work is reused."""

    def __init__(self, database: sqlite3.Connection, settings: str) -> None:
        self._database = database
        self._settings = settings
        self._committed = time.monotonic()
        database.executescript(_SCHEMA)

    def stamp(self, path: Path) -> str:
        with suppress(OSError):  # reading will name the file
            state = path.stat()
            # Unlike the time of modification, the time of change cannot be set back.
            return ascii((self._settings, str(path), state.st_size, state.st_mtime_ns, state.st_ctime_ns))
        return ""

    def has(self, file: str, stamp: str) -> bool:
        """Whether this state of the file was scored whole. One that had a problem is tried again."""
        query = "SELECT 1 FROM files WHERE file = ? AND stamp = ? AND status = 'analysed'"
        return self._database.execute(query, (file, stamp)).fetchone() is not None

    def add(self, scored: Scored, stamp: str) -> None:
        file = scored.outcome.file
        arrays = {"times": scored.times} | scored.outputs
        self._database.execute("DELETE FROM pieces WHERE file = ?", (file,))
        for first in range(0, len(scored.times), _ROWS_A_PIECE):
            content = io.BytesIO()
            piece = {name: values[first : first + _ROWS_A_PIECE] for name, values in arrays.items()}
            np.savez(content, allow_pickle=False, **piece)
            self._database.execute("INSERT INTO pieces VALUES (?, ?, ?)", (file, first, content.getbuffer()))
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", (*scored.outcome, stamp))
        if time.monotonic() - self._committed > _SECONDS_BETWEEN_COMMITS:
            self.commit()

    def commit(self) -> None:
        self._database.commit()
        self._committed = time.monotonic()

    def outcome(self, file: str) -> Outcome:
        query = "SELECT file, status, seconds, problem FROM files WHERE file = ?"
        return Outcome(*self._database.execute(query, (file,)).fetchone())

    def pieces(self, file: str, output: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A file's times and its values of one output, piece by piece."""
        for (content,) in self._database.execute("SELECT content FROM pieces WHERE file = ? ORDER BY first", (file,)):
            arrays = np.load(io.BytesIO(content))
            yield arrays["times"], arrays[output]


@contextmanager
def kept_progress(out: Path | None, settings: str) -> Iterator[Progress]:
    """Progress that is kept beside `out` until the block succeeds; without `out`, in memory."""
    path = out and out.with_name(f".{out.name}.fastbird-progress")
    try:
        with closing(sqlite3.connect(path or ":memory:")) as database:
            yield Progress(database, settings)
    except sqlite3.Error as error:
        raise FastbirdError(f"Cannot keep progress in {path}: {error}. Make room, or delete that file.") from error
    if path:
        path.unlink()
