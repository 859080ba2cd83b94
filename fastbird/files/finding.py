"""Finding users' files in folders, and naming them."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastbird.errors import FastbirdError
from fastbird.files.folders import PathLike

VENDOR_SUFFIXES = {".wac", ".w4v"}
AUDIO_SUFFIXES = VENDOR_SUFFIXES | {
    ".wav", ".wave", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a",
    ".mp4", ".aac",
}  # fmt: skip
_OTHER_AUDIO_SUFFIXES = {
    ".wma", ".amr", ".caf", ".au", ".snd", ".wv", ".ape", ".ac3", ".mka", ".webm", ".3gp", ".mp2", ".m4b", ".sud",
    ".zc", ".pcm", ".dss", ".voc",
}  # fmt: skip
_AUDIO_SIGNATURES = (b"RF64", b"fLaC", b"OggS", b"ID3", b"#!AMR", b"caff", b"wvpk", b".snd")


@dataclass
class Listing:
    """Everything under some folders but hidden files, each by its name in tables."""

    root: Path
    audio: dict[str, Path] = field(default_factory=dict)
    others: dict[str, Path] = field(default_factory=dict)
    problems: dict[str, tuple[Path, str]] = field(default_factory=dict)  # what is or may hold audio, and is not read

    def only(self, wanted: Callable[[str], bool]) -> "Listing":
        groups: list[Any] = [self.audio, self.others, self.problems]
        return Listing(self.root, *({name: each for name, each in group.items() if wanted(name)} for group in groups))


def find_files(folder: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """The files with these suffixes, by name under `folder`. None may be out of reach."""
    files, problems = _walk([folder])
    for path, problem in problems.items():
        if path.is_dir() or path.suffix.lower() in (*suffixes, ""):
            raise FastbirdError(f"{path} is {problem}. Mend it, or name a folder without it.")
    return {name_under(path, folder): path for path in files if path.suffix.lower() in suffixes}


def list_audio(paths: Iterable[PathLike], repeats: bool = False) -> Listing:
    """Files are named from the deepest folder that holds them all, so that sites stay apart.

    A link to a file that is listed already is left out, unless `repeats`: its folder may be a label.
    """
    given = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links keep their own names)
    if not given:
        raise FastbirdError("Name at least one audio file or folder.")
    if missing := [path for path in given if not path.exists()]:
        raise FastbirdError(f"{missing[0]} does not exist.")
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in given]))
    named = {path for path in given if not path.is_dir()}
    files, problems = _walk([path for path in given if path.is_dir()])
    files = sorted({*files, *named}, key=Path.as_posix)

    listing = Listing(root, problems={name_under(path, root): (path, problem) for path, problem in problems.items()})
    for path in files if repeats else _each_once(files):
        name = name_under(path, root)
        if path in named or path.suffix.lower() in AUDIO_SUFFIXES:
            listing.audio[name] = path
        elif path.suffix.lower() in _OTHER_AUDIO_SUFFIXES:
            listing.problems[name] = path, "audio in a format that is not read; convert it to WAV or FLAC"
        elif _starts_as_audio(path):
            listing.problems[name] = path, "looks like audio, but has no audio extension; rename it"
        else:
            listing.others[name] = path
    return listing


def _walk(roots: list[Path]) -> tuple[list[Path], dict[Path, str]]:
    """The files in a fixed order, and what is out of reach. A folder is entered once, by its own path if it can be."""
    files = []
    problems = {}
    seen: set[Path] = set()
    above = {parent for root in roots for parent in (*root.resolve().parents, *root.absolute().parents)}
    waiting = deque(roots)
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if real in seen or (real in above and folder not in roots):
            continue
        seen.add(real)
        try:
            entries = sorted((entry for entry in os.scandir(folder) if entry.name[0] != "."), key=lambda e: e.name)
        except OSError as error:
            problems[folder] = f"a folder that cannot be listed ({error.strerror})"
            continue
        for entry in entries:
            path = folder / entry.name
            if entry.is_symlink() and not os.path.exists(path):  # noqa: PTH110 (it raises for no loop or permission)
                problems[path] = "a link to something that is not there"
            elif entry.is_dir():
                (waiting.append if entry.is_symlink() else waiting.appendleft)(path)
            elif entry.is_file():
                files.append(path)
    return sorted(files, key=Path.as_posix), dict(sorted(problems.items()))


def _each_once(files: list[Path]) -> list[Path]:
    """A file itself comes before links to it."""
    first: dict[str, Path] = {}
    for path in sorted(files, key=os.path.islink):
        first.setdefault(os.path.realpath(path), path)
    return sorted(first.values(), key=Path.as_posix)


def _starts_as_audio(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(12)
    except OSError:
        return False
    return head.startswith(_AUDIO_SIGNATURES) or head[8:] in (b"WAVE", b"AIFF", b"AIFC") or head[4:] == b"ftypM4A "


def name_under(path: Path, root: Path) -> str:
    """A file's name in tables: relative, with forward slashes, and valid as UTF-8."""
    return printable(path.relative_to(root))


def printable(path: Path) -> str:
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")
