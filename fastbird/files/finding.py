"""Finding users' files in folders, and naming them."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from fastbird.errors import FastbirdError
from fastbird.files.folders import PathLike

VENDOR_SUFFIXES = {".wac", ".w4v"}
AUDIO_SUFFIXES = VENDOR_SUFFIXES | {
    ".wav", ".wave", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a",
    ".mp4", ".aac",
}  # fmt: skip


def find_files(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """The files with these suffixes, by name under `folder`, in a fixed order. Hidden ones are left out."""
    found = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and Path(parent, name).resolve() not in seen
        )
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in suffixes]
    return {name_under(path, folder): path for path in sorted(found, key=Path.as_posix)}


def _raise(error: OSError) -> None:
    raise FastbirdError(f"Cannot list {error.filename}: {error.strerror}. Allow access, or name a folder without it.")


def name_under(path: Path, root: Path) -> str:
    """A file's name in tables: relative, with forward slashes, and valid as UTF-8."""
    return printable(path.relative_to(root))


def printable(path: Path) -> str:
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")


def named_audio(paths: Iterable[PathLike]) -> dict[str, Path]:
    """Each file once, named from the deepest folder that holds them all, so that sites stay apart."""
    given = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links keep their own names)
    if not given:
        raise FastbirdError("Name at least one audio file or folder.")
    if missing := [path for path in given if not path.exists()]:
        raise FastbirdError(f"{missing[0]} does not exist.")
    files = [
        file for path in given for file in (find_files(path, AUDIO_SUFFIXES).values() if path.is_dir() else [path])
    ]
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in given]))
    return {name_under(file, root): file for file in files}
