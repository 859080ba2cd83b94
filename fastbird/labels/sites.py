"""Each recording's site: a folder, a part of its name, or a column of the user's table."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.folders import PathLike
from fastbird.files.tables import normal, read_table

_KEY_COLUMNS = ("file", "filename", "path", "folder", "recorder", "device", "card")


def sites_of(files: pl.Series, rule: PathLike | None, root_name: str | None = None) -> pl.Series:
    """Null where the rule gives none. `files` are named from the scored folder, which is called `root_name`."""
    text = os.fspath(rule or "folder")
    if level := re.fullmatch(r"folder(?::([1-9]))?", text):
        depth = int(level[1] or 1)
        parts = files.str.replace_all("\\", "/", literal=True).str.split("/")
        found = pl.select(
            pl.when(parts.list.len() > depth).then(parts.list.get(depth - 1, null_on_oob=True))
        ).to_series()
        found = found.fill_null(root_name) if root_name and not level[1] else found
    elif text.startswith(("name:", "path:")):
        found = pl.Series(matches_in(files, text, "--site"), dtype=pl.String)
    else:
        found = _from_table(files, text)
    if rule and len(files) and found.is_null().all():
        raise FastbirdError(f"--site {text} gives none of the files a site. They are named as in {some(files, 2)}.")
    return found.str.normalize("NFC").alias("site")


def matches_in(files: Iterable[str], rule: str, option: str) -> list[str | None]:
    """What the groups of `name:REGEX` or `path:REGEX`, or else all of it, match in each file's name or path."""
    part, _, expression = rule.partition(":")
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise FastbirdError(f"{option} {rule} is no regular expression: {error}.") from None
    found = (pattern.search(file.rpartition("/")[2] if part == "name" else file) for file in files)
    return [match and ("/".join(match.groups("")) or match[0]) for match in found]


def _from_table(files: pl.Series, rule: str) -> pl.Series:
    """`FILE` or `FILE:COLUMN`. Its keys are files, folders, or the recorders' names with which file names begin."""
    path, column = (rule, "site") if Path(rule).exists() or ":" not in rule else rule.rsplit(":", 1)
    if not Path(path).is_file():
        raise FastbirdError(f"--site must be folder, folder:LEVEL, name:REGEX, path:REGEX or a table; not {rule}.")
    table = read_table(Path(path), (*_KEY_COLUMNS, column))
    given = table.text(*(name for name in _KEY_COLUMNS if name != column.casefold()))
    keys = given.str.replace_all("\\", "/", literal=True).str.strip_chars("/").str.to_lowercase()
    rows = pl.DataFrame({"key": keys, "site": table.text(column, required=not table.find(column))})
    table.refuse(rows.select(pl.col("site").n_unique().over("key") > 1).to_series(), given.name, "has two sites")
    sites = dict(rows.iter_rows())
    return pl.Series(
        [next((sites[key] for key in _keys(file) if key in sites), None) for file in files], dtype=pl.String
    )


def _keys(file: str) -> list[str]:
    """What a table may call a file, the most exact first."""
    path = PurePosixPath(normal(file).lower())
    words = path.stem.split("_")
    recorders = ["_".join(words[:count]) for count in range(len(words), 0, -1)]
    return [str(path), path.name, *map(str, path.parents[:-1]), *reversed(path.parts[:-1]), *recorders]
