"""A season's scores in parts, one from each machine."""

import os
import re
import zlib
from collections.abc import Iterable
from glob import escape
from pathlib import Path
from typing import NamedTuple

from fastbird.errors import FastbirdError, some
from fastbird.files.folders import PathLike

_NAME = re.compile(r"(.*)\.part-(\d+)-of-(\d+)")


class Part(NamedTuple):
    number: int = 1
    of: int = 1

    @classmethod
    def parse(cls, text: str) -> "Part":
        found = re.fullmatch(r"(\d+)/(\d+)", text)
        if not (found and 1 <= int(found[1]) <= int(found[2])):
            raise FastbirdError(f"--part must be as in 2/8, counted from 1; not {text!r}.")
        return cls(int(found[1]), int(found[2]))

    def has(self, file: str) -> bool:
        """By its name, so that a file stays in its part as the season grows."""
        return zlib.crc32(file.encode()) % self.of == self.number - 1

    def path(self, whole: Path) -> Path:
        return whole if self.of == 1 else whole.with_stem(f"{whole.stem}.part-{self.number}-of-{self.of}")


def part_in_environment() -> str | None:
    """This process's part under torchrun, in a SLURM array, or both."""
    rank, ranks, task, first, last, step, tasks = (
        int(os.environ.get(name, default))
        for name, default in {
            "RANK": 0,
            "WORLD_SIZE": 1,
            "SLURM_ARRAY_TASK_ID": 0,
            "SLURM_ARRAY_TASK_MIN": 0,
            "SLURM_ARRAY_TASK_MAX": -1,
            "SLURM_ARRAY_TASK_STEP": 1,
            "SLURM_ARRAY_TASK_COUNT": 1,
        }.items()
    )
    if last >= 0 and last != first + step * (tasks - 1):
        raise FastbirdError("This SLURM array has gaps, so it cannot split the files. Give each task a --part.")
    return f"{(task - first) // step * ranks + rank + 1}/{tasks * ranks}" if tasks * ranks > 1 else None


def tables_of(given: Iterable[PathLike]) -> list[Path]:
    """The tables, with a name standing for its parts. One part may be named alone; of several, none may be missing."""
    tables: list[Path] = []
    for path in map(Path, given):
        beside = path.parent.glob(f"{escape(path.stem)}.part-*-of-*{escape(path.suffix)}")
        parts = sorted(each for each in beside if _NAME.fullmatch(each.stem))
        if parts and path.exists():
            raise FastbirdError(f"There is both {path} and {parts[0].name}. Name the parts, or move one away.")
        _require_all(parts)
        tables += parts or [path]
    if len(tables := list(dict.fromkeys(tables))) > 1:
        _require_all(tables)
    return tables


def _require_all(tables: list[Path]) -> None:
    names = [name for table in tables if (name := _NAME.fullmatch(table.stem))]
    splits = dict.fromkeys((name[1], int(name[3])) for name in names)
    for stem, count in splits:
        if len(counts := [other for its_stem, other in splits if its_stem == stem]) > 1:
            raise FastbirdError(f"{stem} is there in {count} parts and in {counts[-1]}. Remove the earlier ones.")
        found = {int(name[2]) for name in names if (name[1], int(name[3])) == (stem, count)}
        if missing := [f"{number}/{count}" for number in range(1, count + 1) if number not in found]:
            raise FastbirdError(f"{stem} lacks the parts {some(missing)}. Run predict again with each as --part.")
