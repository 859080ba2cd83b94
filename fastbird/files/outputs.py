"""Writing result files without ever replacing a file that fastbird did not write, or that was edited since.

A hidden receipt beside the results lists what was written, with its checksums.
"""

import filecmp
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path

from fastbird.errors import FastbirdError
from fastbird.files.folders import atomic, file_sha256, locked, write_bytes

log = logging.getLogger(__name__)


class Receipt:
    def __init__(self, path: Path) -> None:
        self._path = path
        lines = path.read_bytes().splitlines() if path.exists() else []
        self._entries = {tuple(os.fsdecode(line).split(" ", 1)) for line in lines if b" " in line}

    def covers(self, file: Path) -> bool:
        return file.is_file() and not file.is_symlink() and self._entry(file, file) in self._entries

    def _entry(self, file: Path, content: Path) -> tuple[str, str]:
        return file_sha256(content), os.path.relpath(file.parent.resolve() / file.name, self._path.parent)

    def require_replaceable(self, file: Path) -> None:
        is_empty = file.is_file() and not file.stat().st_size
        if file.exists() and not (is_empty or self.covers(file)):
            raise FastbirdError(
                f"{file} exists, and fastbird did not write it or it was edited since. "
                "Delete it, or choose another name."
            )

    @contextmanager
    def writing(self, file: Path, durable: bool = True) -> Iterator[Path]:
        """Yield a scratch path that becomes `file` if the block succeeds."""
        self.require_replaceable(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic(file, durable) as scratch:
            yield scratch
            # Listed first, so that a kill in between leaves either version covered.
            with self._path.open("ab") as lines:
                lines.write(os.fsencode("\n" + " ".join(self._entry(file, scratch))))


@contextmanager
def claimed(output: Path) -> Iterator[Receipt]:
    """Become the only writer of a result: a file, or a folder of files."""
    output = output.parent.resolve() / output.name if output.name not in ("", "..") else output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    lock = output.with_name(f".{output.name}.fastbird-lock")
    with locked(lock, output):
        try:
            yield Receipt(output.with_name(f".{output.name}.fastbird"))
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def writing(file: Path) -> Iterator[Path]:
    """Claim a result that is a single file, and yield the scratch path that becomes it."""
    with claimed(file) as receipt, receipt.writing(file) as scratch:
        yield scratch


def earlier_names(files: Sequence[Path]) -> list[Path]:
    """Free names with one number, under which results can be kept."""
    numbered = ([file.with_stem(f"{file.stem}.earlier-{number}") for file in files] for number in count(1))
    return next(names for names in numbered if not any(map(Path.exists, names)))


@contextmanager
def writing_folder(folder: Path, recordings: set[str]) -> Iterator[Callable[[str], AbstractContextManager[Path]]]:
    """Claim a folder for a result about some `recordings`, and yield a function that does `writing` for a name in it.

    It supersedes an earlier result whose recordings are all among its own: what is left of that goes, unless it was
    edited or moved. The files of any other result stay, and are never replaced.
    """
    if folder.exists() and not folder.is_dir():
        raise FastbirdError(f"{folder} is a file. Name a folder.")
    with claimed(folder) as receipt:
        folder.mkdir(exist_ok=True)
        folder = folder.resolve()
        record = folder.with_name(f".{folder.name}.fastbird-results")
        earlier = json.loads(record.read_bytes()) if record.exists() else []
        others = [result for result in earlier if not recordings.issuperset(result["recordings"])]
        protected = {name for result in others for name in result["files"]}
        superseded = {name for result in earlier for name in result["files"]} - protected
        written = set()

        @contextmanager
        def place(name: str) -> Iterator[Path]:
            file = folder / name
            if name in protected and file.exists():
                raise FastbirdError(f"{file} is the result for other recordings. Choose another folder.")
            written.add(name)
            with receipt.writing(file, durable=False) as scratch:
                yield scratch
                if name not in superseded and file.exists() and not filecmp.cmp(file, scratch, shallow=False):
                    (aside,) = earlier_names([file])
                    log.warning("%s may be of other recordings, and is kept as %s", file, aside.name)
                    file.rename(aside)

        try:
            yield place
            for file in (folder / name for name in superseded - written):
                if file.resolve().is_relative_to(folder) and receipt.covers(file):
                    file.unlink()
            superseded.clear()
        finally:
            kept = [result | {"files": sorted(set(result["files"]) - written)} for result in others]
            own = {"recordings": sorted(recordings), "files": sorted(written | superseded)}
            write_bytes(record, json.dumps([*kept, own]).encode())
