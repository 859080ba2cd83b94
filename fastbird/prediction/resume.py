"""Each finished file's scores, kept in SQLite: a killed `predict` carries on, and a season scores only what is new."""

import io
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastbird.errors import FastbirdError
from fastbird.files.finding import printable
from fastbird.files.ledger import quick_checksum
from fastbird.prediction.predictor import Scored

_SECONDS_BETWEEN_COMMITS = 1.0
_ROWS_A_PIECE = 2048
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, status, seconds, problem, checksum, stamp, settings);
CREATE TABLE IF NOT EXISTS pieces (path, first, content);
CREATE TABLE IF NOT EXISTS silences (path PRIMARY KEY, silent);
CREATE INDEX IF NOT EXISTS by_path ON pieces (path, first);
"""


class Finished(NamedTuple):
    status: str
    seconds: float
    problem: str | None
    checksum: str | None
    silent: str | None


class Progress:
    """The files that were scored with these `settings`, by path. Scores of other settings are dropped."""

    def __init__(self, database: sqlite3.Connection, settings: str) -> None:
        self._database = database
        self._settings = settings
        self._committed = time.monotonic()
        database.executescript(_SCHEMA)
        self._forget(database.execute("SELECT path FROM files WHERE settings != ?", (settings,)).fetchall())

    def has(self, path: Path, stamp: str) -> bool:
        """Whether this state of the file was scored whole. One that had a problem is tried again."""
        query = "SELECT 1 FROM files WHERE path = ? AND stamp = ? AND status = 'analysed'"
        return self._database.execute(query, (printable(path), stamp)).fetchone() is not None

    def add(self, path: Path, scored: Scored, stamp: str) -> None:
        """Where a file can no longer be read as far as it was, its earlier scores stay."""
        key = printable(path)
        _, status, seconds, problem = scored.outcome
        earlier = self.finished(key)
        if earlier and problem and seconds < earlier.seconds:
            self.note_kept(key, problem)
            return
        self._forget([(key,)])
        arrays = {"times": scored.times} | scored.outputs
        for first in range(0, len(scored.times), _ROWS_A_PIECE):
            content = io.BytesIO()
            piece = {name: values[first : first + _ROWS_A_PIECE] for name, values in arrays.items()}
            np.savez(content, allow_pickle=False, **piece)
            self._database.execute("INSERT INTO pieces VALUES (?, ?, ?)", (key, first, content.getbuffer()))
        row = key, status, seconds, problem, quick_checksum(path), stamp, self._settings
        self._database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        self._database.execute("INSERT INTO silences VALUES (?, ?)", (key, scored.silent))
        if time.monotonic() - self._committed > _SECONDS_BETWEEN_COMMITS:
            self.commit()

    def note_kept(self, path: str, problem: str) -> None:
        """Say that a file's scores are from before its `problem`. It is scored again once it can be."""
        update = "UPDATE files SET problem = ?, stamp = '' WHERE path = ?"
        self._database.execute(update, (f"scored earlier, and now {problem}", path))

    def commit(self) -> None:
        self._database.commit()
        self._committed = time.monotonic()

    def finished(self, path: str) -> Finished | None:
        query = f"SELECT {', '.join(Finished._fields)} FROM files LEFT JOIN silences USING (path) WHERE path = ?"
        row = self._database.execute(query, (path,)).fetchone()
        return row and Finished(*row)

    def pieces(self, path: str, output: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A file's times and its values of one output, piece by piece."""
        for (content,) in self._database.execute("SELECT content FROM pieces WHERE path = ? ORDER BY first", (path,)):
            arrays = np.load(io.BytesIO(content))
            yield arrays["times"], arrays[output]

    def _forget(self, paths: list[tuple[str]]) -> None:
        for table in ("files", "pieces", "silences"):
            self._database.executemany(f"DELETE FROM {table} WHERE path = ?", paths)


def stamp_of(path: Path) -> str:
    """Stands for a file's state. Unlike the time of modification, the time of change cannot be set back."""
    with suppress(OSError):  # reading will name the file
        state = path.stat()
        return ascii((state.st_size, state.st_mtime_ns, state.st_ctime_ns))
    return "unreadable"


@contextmanager
def kept_progress(out: Path | None, settings: str) -> Iterator[Progress]:
    """Progress that is kept in a hidden file beside `out`; without `out`, in memory."""
    path = out and out.with_name(f".{out.name}.fastbird-scores")
    try:
        with closing(sqlite3.connect(path or ":memory:")) as database:
            yield Progress(database, settings)
    except sqlite3.Error as error:
        raise FastbirdError(f"Cannot keep progress in {path}: {error}. Make room, or delete that file.") from error
