"""Matching the file names in a table to audio files, in linear time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.finding import AUDIO_SUFFIXES
from fastbird.files.tables import normal
from fastbird.labels.recordings import catalogue_numbers

_ABSOLUTE = r"[/\\]|[A-Za-z]:[/\\]"
_LABEL_FILE_ENDING = r"[_. -](labels?|audacity|annotations?|hawkears|raven|selections?)$"

Folders = tuple[str, ...]  # from the file upwards
Row = tuple[str, str | None]  # a name as a table writes it, and a hint at its folder


class _Name(NamedTuple):
    folders: Folders
    name: str
    stem: str  # without an audio extension

    @classmethod
    def of(cls, path: str) -> "_Name":
        name, *above = normal(path).casefold().replace("\\", "/").split("/")[::-1]
        folders = tuple(folder for folder in above if folder not in ("", ".", ".."))
        stem, dot, suffix = name.rpartition(".")
        return cls(folders, name, stem if dot + suffix in AUDIO_SUFFIXES else name)


class FileMatcher:
    """Finds the audio file that a table means, when either side may leave out folders or the extension.

    `files` may map each name to where it lies, so that `siteB/x.wav` is not taken for the `x.wav` of a folder siteA.
    """

    def __init__(self, files: Iterable[str] | Mapping[str, Path]) -> None:
        self._paths = files if isinstance(files, Mapping) else {}
        self._names = {file: _Name.of(file) for file in files}
        self._folders = {folder for name in self._names.values() for folder in name.folders}
        self._in_exactly: defaultdict[tuple[str, Folders], list[str]] = defaultdict(list)
        self._in_or_under: defaultdict[tuple[str, Folders], list[str]] = defaultdict(list)
        for file, (folders, name, stem) in self._names.items():
            # BirdCLEF 2021 adds a date to the name that its labels use.
            for spelling in {name, stem, re.sub(r"_\d{8}$", "", stem)}:
                self._in_exactly[spelling, folders].append(file)
                for depth in range(len(folders) + 1):
                    self._in_or_under[spelling, folders[:depth]].append(file)

    def match(
        self, written: Iterable[str], source: str, folder_hints: Iterable[str | None] | None = None
    ) -> list[str | None]:
        """The file that each written name means, or None. A hint decides between files of one name."""
        written = list(written)
        rows = list(zip(written, [None] * len(written) if folder_hints is None else folder_hints, strict=True))
        found = {row: self._by_path(*row) for row in dict.fromkeys(rows)}
        taken = set(found.values())
        for row in [row for row, file in found.items() if file is None]:
            found[row] = None if (file := self._from_another_machine(row[0])) in taken else file
        found |= dict.fromkeys(self._beside_ours(found))
        _refuse_shared({name: file for (name, _), file in found.items()}, source)
        unmatched = [row for row, file in found.items() if file is None]
        numbers = catalogue_numbers(pl.Series([name for name, _ in unmatched], dtype=pl.String))
        found |= zip(unmatched, self.by_catalogue(numbers), strict=True)
        return [found[row] for row in rows]

    def by_catalogue(self, numbers: pl.Series) -> list[str | None]:
        """The only file that has each catalogue number in its name, or its digits as its name."""
        if not numbers.is_not_null().any():
            return [None] * len(numbers)
        files = defaultdict(list)
        for (file, name), number in zip(
            self._names.items(), catalogue_numbers(pl.Series(list(self._names))), strict=True
        ):
            files[number or name.stem].append(file)
        fitting = [
            (files.get(number) or files.get(re.sub(r"\D", "", number), [])) if number else [] for number in numbers
        ]
        return [each[0] if len(each) == 1 else None for each in fitting]

    def _by_path(self, written: str, folder_hint: str | None) -> str | None:
        """The folders that both sides give must agree, from the file upwards."""
        folders, *_ = wanted = _Name.of(written)
        spelling = self._spelling(wanted)
        hinted = (folder_hint.casefold(),) if folder_hint and not folders else None
        options = [self._in_exactly.get((spelling, folders)), hinted and self._in_or_under.get((spelling, hinted))]
        options.append(self._in_or_under.get((spelling, folders)))
        options += [self._in_exactly.get((spelling, folders[:depth])) for depth in reversed(range(len(folders)))]
        best = next(filter(None, options), [])
        if len(best) > 1:
            best = [file for file in best if file == written] or best
        if len(best) > 1:
            raise FastbirdError(f"{written!r} could be any of {some(best)}. Give its folder in the table.")
        return best[0] if best and not self._is_elsewhere(written, best[0]) else None

    def _beside_ours(self, found: Mapping[Row, str | None]) -> list[Row]:
        """Where the table has `E:/cards/siteA` for our siteA, its `E:/cards/siteB` is another place."""
        agreeing = set()
        others = {}
        for row, file in found.items():
            if file and re.match(_ABSOLUTE, row[0]):
                theirs = _Name.of(row[0]).folders
                ours = _Name.of(str(self._paths.get(file, file))).folders
                if theirs[:1] == ours[:1]:
                    agreeing.add(theirs[1:])
                else:
                    others[row] = theirs[1:]
        return [row for row, parents in others.items() if parents in agreeing]

    def _spelling(self, wanted: _Name) -> str:
        spellings = wanted.name, wanted.stem, re.sub(_LABEL_FILE_ENDING, "", wanted.name)
        return next((each for each in spellings if (each, ()) in self._in_or_under), wanted.name)

    def _is_elsewhere(self, written: str, file: str) -> bool:
        """Whether the written path leads to another place than the file's own."""
        if file not in self._paths:
            return False
        if re.match(_ABSOLUTE, written):
            here = self._paths[file]
            in_the_same_tree = Path(written).parent.parent == here.absolute().parent.parent != Path("/")
            return in_the_same_tree and Path(written).parent.resolve() != here.parent.resolve()
        folders = _Name.of(written).folders
        return folders != _Name.of(str(self._paths[file].absolute())).folders[: len(folders)]

    def _from_another_machine(self, written: str) -> str | None:
        """An absolute path matches a unique name, unless its folder is one of ours, or beside ours."""
        wanted = _Name.of(written)
        named = self._in_or_under.get((self._spelling(wanted), ()), [])
        is_foreign = re.match(_ABSOLUTE, written) and self._folders.isdisjoint(wanted.folders[:1])
        return named[0] if is_foreign and len(named) == 1 and not self._is_elsewhere(written, named[0]) else None


def _refuse_shared(matches: Mapping[str, str | None], source: str) -> None:
    """`siteA/1.wav` and `siteB/1.wav` both fit a bare `1.wav`, and cannot both mean it."""
    claimed: dict[str, tuple[str, Folders]] = {}
    for written, file in matches.items():
        if file is not None:
            folders = _Name.of(written).folders
            rival, theirs = claimed.setdefault(file, (written, folders))
            if any(ours != other for ours, other in zip(folders, theirs, strict=False)):
                raise FastbirdError(
                    f"{rival} and {written} in {source} could both mean {file}. "
                    "Run on the folder above it, or remove the rows of other folders."
                )
            if len(folders) > len(theirs):
                claimed[file] = written, folders


def match_files(
    written: Iterable[str], files: Iterable[str] | Mapping[str, Path], source: str
) -> dict[str, str | None]:
    """The file that each written name means, or None."""
    names = list(dict.fromkeys(written))
    return dict(zip(names, FileMatcher(files).match(names, source), strict=True))


def renamed(spans: pl.DataFrame, matches: Mapping[str, str | None], files: Iterable[str]) -> pl.DataFrame:
    """Timed spans under the names of the `files` that they matched, without those that matched none."""
    later = spans["end_file"].drop_nulls().unique()
    end_files = match_files(later, files, "the labels") if len(later) else {}
    return spans.with_columns(
        pl.col("file").replace_strict(matches, default=None, return_dtype=pl.String),
        pl.col("end_file").replace_strict(end_files, default=None, return_dtype=pl.String),
    ).drop_nulls("file")
