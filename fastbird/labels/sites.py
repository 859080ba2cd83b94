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
_LEVEL = re.compile(r"folder(?::([1-9]))?")
_PATTERNS = ("name:", "path:")


def sites_of(files: pl.Series, rule: PathLike | None, root_name: str | None = None) -> pl.Series:
    """Null where the rule gives none. `files` are named from the scored folder, which is called `root_name`."""
    text = os.fspath(rule or "folder")
    if level := _LEVEL.fullmatch(text):
        depth = int(level[1] or 1)
        parts = files.str.replace_all("\\", "/", literal=True).str.split("/")
        found = pl.select(
            pl.when(parts.list.len() > depth).then(parts.list.get(depth - 1, null_on_oob=True))
        ).to_series()
        found = found.fill_null(root_name) if root_name and not level[1] else found
    elif text.startswith(_PATTERNS):
        found = pl.Series(matches_in(files, text, "--site"), dtype=pl.String)
    else:
        found = _from_table(files, text, root_name)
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


def sites_listed(rule: PathLike | None) -> list[str]:
    """All the sites of a rule that is a table, with or without audio."""
    text = os.fspath(rule or "folder")
    return [] if _LEVEL.fullmatch(text) or text.startswith(_PATTERNS) else list(filter(None, _table(text)[1].values()))


def _from_table(files: pl.Series, rule: str, root_name: str | None) -> pl.Series:
    kind, sites = _table(rule)
    found = (next((sites[key] for key in _keys(file, kind, root_name) if key in sites), None) for file in files)
    return pl.Series(list(found), dtype=pl.String)


def _table(rule: str) -> tuple[str, dict[str, str | None]]:
    """Of `FILE` or `FILE:COLUMN`: the name of its column of keys, and each key's site."""
    path, column = (rule, "site") if Path(rule).exists() or ":" not in rule else rule.rsplit(":", 1)
    if not Path(path).is_file():
        raise FastbirdError(f"--site must be folder, folder:LEVEL, name:REGEX, path:REGEX or a table; not {rule}.")
    table = read_table(Path(path), (*_KEY_COLUMNS, column))
    given = table.text(*(name for name in _KEY_COLUMNS if name != column.casefold()))
    keys = given.str.replace_all("\\", "/", literal=True).str.strip_chars("/").str.to_lowercase()
    rows = pl.DataFrame({"key": keys, "site": table.text(column, required=not table.find(column))})
    rows = rows.with_columns(pl.all().str.replace_all("\N{NO-BREAK SPACE}", " "))
    table.refuse(rows.select(pl.col("site").n_unique().over("key") > 1).to_series(), given.name, "has two sites")
    return given.name.casefold(), dict(rows.iter_rows())


def _keys(file: str, kind: str, root_name: str | None) -> list[str]:
    """What a table's column of this `kind` may call a file, the most exact first."""
    path = PurePosixPath(normal(file).lower())
    rooted = normal(root_name or "").lower() / path
    as_file = [str(path), str(rooted), path.name]
    as_folder = [*map(str, (*path.parents[:-1], *rooted.parents[:-1])), *reversed(path.parts[:-1])]
    as_recorder = [path.stem[: word.end()] for word in re.finditer(r"[^\W_]+", path.stem)][::-1]
    if kind in ("recorder", "device"):
        return [*as_recorder, *as_file, *as_folder]
    return [*as_file, *as_folder, *as_recorder]
