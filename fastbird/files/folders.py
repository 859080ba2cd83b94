"""Self-describing output folders: one writer at a time, atomic files, and a manifest written last."""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from fastbird.errors import FastbirdError

if TYPE_CHECKING:
    import polars as pl

PathLike = str | os.PathLike[str]
# A manifest may only name files in its own folder.
FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]

MANIFEST = "manifest.json"
_LOCK = ".fastbird-lock"


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds.

    Waiting for the disk is too slow for thousands of small files that are quickly made again.
    """
    scratch = path.with_name(f".{path.name}.fastbird-partial")
    scratch.unlink(missing_ok=True)  # never written through a link
    try:
        yield scratch
        if durable:
            with scratch.open("r+b") as written:
                os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_parquet(path: Path, frame: "pl.DataFrame") -> None:
    content = io.BytesIO()  # via memory, so that a full disk is an OSError that says so
    frame.write_parquet(content)
    write_bytes(path, content.getvalue())


@contextmanager
def locked(lock_file: Path, output: Path) -> Iterator[None]:
    import filelock

    try:
        held = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise FastbirdError(f"Another command is writing {output}. Wait, or choose another --out.") from None
    with held:
        yield


def writing_again(folder: Path) -> AbstractContextManager[None]:
    """Become the only writer of a finished folder."""
    return locked(folder / _LOCK, folder)


def inside(folder: Path, name: str) -> Path:
    """A file of a stored folder, which may have come from a stranger."""
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise FastbirdError(f"{path} links to a file outside its folder. Replace the link with a copy.")
    if not path.is_file():
        raise FastbirdError(f"{path} is missing. Copy the whole folder again.")
    return path


def as_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """For an argument that takes one path or several."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class StoredFile(Record):
    name: FileName
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(name=path.name, size=path.stat().st_size, sha256=file_sha256(path))

    def read(self, folder: Path) -> bytes:
        content = inside(folder, self.name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise FastbirdError(f"{folder / self.name} is damaged. Copy or make the folder again.")
        return content


class Manifest(Record):
    """What a folder is. Subclasses give `kind` and `format_version` their current values as defaults."""

    command: ClassVar[str]  # the command that writes such a folder
    while_unfinished: ClassVar[str | None] = None  # a file that marks it too, since a copy may lack hidden files

    kind: str
    format_version: int

    @classmethod
    def read(cls, folder: Path, name: str = MANIFEST) -> Self:
        kind, newest = (cls.model_fields[field].default for field in ("kind", "format_version"))
        if not (folder / name).exists():
            if cls._is_begun(folder):
                raise FastbirdError(f"{folder} is an unfinished {kind}. Run the same `{cls.command}` again.")
            problem = f"is not a {kind}" if folder.exists() else "does not exist"
            raise FastbirdError(f"{folder} {problem}. `{cls.command}` makes a {kind}.")
        try:
            content = inside(folder, name).read_bytes()
            found = json.loads(content)
            if found["kind"] != kind:
                raise FastbirdError(f"{folder} is a {found['kind']}. `{cls.command}` makes a {kind}.")
            if found["format_version"] > newest:
                raise FastbirdError(
                    f"{folder} has format version {found['format_version']}, and this fastbird reads up to "
                    f"{newest}. Upgrade fastbird."
                )
            return cls.model_validate_json(content)
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise FastbirdError(f"{folder / name} is damaged, or does not describe a {kind}.") from error

    def write(self, folder: Path, name: str = MANIFEST) -> None:
        write_bytes(folder / name, self.model_dump_json(indent=2).encode() + b"\n")

    @classmethod
    @contextmanager
    def claim(cls, folder: Path) -> Iterator[Self | None]:
        """Become the only writer of a folder that is new, empty, or of this kind.

        Yields the manifest if the folder is finished already.
        """
        if (folder / MANIFEST).exists():
            yield cls.read(folder)
            return
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        marker = folder / cls._marker()
        if not cls._is_begun(folder) and any(path.name != _LOCK for path in folder.iterdir()):
            raise FastbirdError(f"{folder} already holds other files. Choose a new or empty folder for --out.")
        with locked(folder / _LOCK, folder):
            marker.touch()
            try:
                yield cls.read(folder) if (folder / MANIFEST).exists() else None
            finally:
                untouched = {path.name for path in folder.iterdir()} <= {_LOCK, marker.name}
                if untouched or (folder / MANIFEST).exists():
                    marker.unlink()
                    (folder / _LOCK).unlink(missing_ok=True)
                if untouched and is_new:
                    folder.rmdir()

    @classmethod
    def _is_begun(cls, folder: Path) -> bool:
        if (folder / cls._marker()).exists():
            return True
        with suppress(FastbirdError):
            name = cls.while_unfinished
            return bool(name and (folder / name).is_file() and cls.read(folder, name))
        return False

    @classmethod
    def _marker(cls) -> str:
        return ".unfinished-" + cls.model_fields["kind"].default.replace(" ", "-")
