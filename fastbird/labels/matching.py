"""Matching the file names in a table to audio files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from fastbird.errors import FastbirdError, some
from fastbird.files.tables import normal


class FileMatcher:
    """Finds the audio file that a table means, when either side may leave out folders or the extension."""

    def __init__(self, files: Iterable[str]) -> None:
        self._by_name: defaultdict[str, list[str]] = defaultdict(list)
        for file in files:
            path = _path(file.casefold())
            # BirdCLEF 2021 adds a date to the name that its labels use.
            for name in {path.name, path.stem, re.sub(r"_\d{8}$", "", path.stem)}:
                self._by_name[name].append(file)

    def find(self, written: str, folder_hint: str | None = None) -> str | None:
        path = _path(written)
        named = self._by_name.get(path.name.casefold()) or self._by_name.get(path.stem.casefold(), [])
        # The folders that both sides give must agree, from the file upwards.
        agreeing = {}
        for file in named:
            found = _path(file)
            pairs = list(zip(found.parent.parts[::-1], path.parent.parts[::-1], strict=False))
            if all(ours.casefold() == theirs.casefold() for ours, theirs in pairs):
                agreeing[file] = (found == path, len(pairs), found.parent.name == folder_hint)
        best = [file for file, rank in agreeing.items() if rank == max(agreeing.values())]
        if len(best) > 1:
            raise FastbirdError(f"{written!r} could be any of {some(best)}. Give its folder in the table.")
        return best[0] if best else None


def refuse_shared_matches(matches: Mapping[str, str | None], source: str) -> None:
    """`siteA/1.wav` and `siteB/1.wav` both fit a bare `1.wav`, and cannot both mean it."""
    claimed: dict[str, tuple[str, list[str]]] = {}
    for written, file in matches.items():
        if file is not None:
            folders = re.split(r"[/\\]", written.casefold())[-2::-1]
            rival, theirs = claimed.setdefault(file, (written, folders))
            if any(ours != other for ours, other in zip(folders, theirs, strict=False)):
                raise FastbirdError(
                    f"{rival} and {written} in {source} could both mean {file}. "
                    "Run on the folder above it, or remove the rows of other folders."
                )


def match_files(written: Iterable[str], files: Iterable[str], source: str) -> dict[str, str | None]:
    """The file that each written name means, or None."""
    matcher = FileMatcher(files)
    found = {name: matcher.find(name) for name in dict.fromkeys(written)}
    refuse_shared_matches(found, source)
    return found


def _path(name: str) -> PurePosixPath:
    return PurePosixPath(normal(name).replace("\\", "/"))
