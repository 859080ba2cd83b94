"""Which recordings a folder holds, and their labels and classes."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import polars as pl

from fastbird import labels
from fastbird.audio import find_audio, name_under
from fastbird.errors import FastbirdError, some
from fastbird.scores import KEY_COLUMNS
from fastbird.tables import from_frame, normal, read_table

log = logging.getLogger(__name__)


class Catalog(NamedTuple):
    recordings: pl.DataFrame  # file, primary, secondary, author, rating, license; sorted by file
    paths: dict[str, Path]  # by file
    classes: list[str]
    left_out: dict[str, str]  # why, by file


def build_catalog(src: Path, metadata: Path | None, classes: Path | None) -> Catalog:
    if not src.is_dir():
        raise FastbirdError(f"{src} is not a folder. Point --src at the folder of recordings.")
    paths = {name_under(path, src): path for path in find_audio(src)}
    if not paths:
        raise FastbirdError(f"{src} holds no audio files.")
    # `test_audio` must not pick up the labels of `train_audio`.
    stem = src.name.removesuffix("_short_audio").removesuffix("_audio")
    metadata = metadata or _beside(src, [f"{stem}_metadata.csv", f"{stem}.csv"])
    recordings, left_out = _from_metadata(metadata, paths) if metadata else _from_folders(src, paths)

    found = sorted(set(recordings["primary"]))
    names = _classes(src, classes, found)
    if reserved := set(names) & set(KEY_COLUMNS):
        raise FastbirdError(f"A class cannot be named {some(sorted(reserved))}: scores tables use that name.")
    known = recordings.filter(pl.col("primary").is_in(names))
    left_out |= dict.fromkeys(recordings.join(known, "file", "anti")["file"], "its label is not a class")
    if unknown := sorted({label for listed in known["secondary"] for label in listed} - set(names)):
        log.warning("Ignoring %d secondary labels that are not classes: %s", len(unknown), some(unknown))
    secondary = [
        sorted(set(listed) & set(names) - {primary})
        for primary, listed in known["primary", "secondary"].rows()
    ]
    known = known.with_columns(pl.Series("secondary", secondary, dtype=pl.List(pl.String)))
    return Catalog(known.sort("file"), paths, names, left_out)


def _beside(src: Path, names: Iterable[str]) -> Path | None:
    return next((src.parent / name for name in names if (src.parent / name).is_file()), None)


def _classes(src: Path, given: Path | None, found: Sequence[str]) -> list[str]:
    table = given or _beside(src, ["taxonomy.csv", "sample_submission.csv"])
    names = labels.read_classes(table) if table else []
    if given and not set(names) & set(found):
        raise FastbirdError(f"{given} lists none of the recordings' labels ({some(found)}).")
    if not names:
        return list(found)
    log.info("Classes from %s", table)
    # A table that was merely found must not cost the user recordings.
    unlisted = [] if given else [name for name in found if name not in names]
    if unlisted:
        log.warning("Adding %d classes that %s lacks: %s", len(unlisted), table, some(unlisted))
    return names + unlisted


def _from_folders(src: Path, files: Iterable[str]) -> tuple[pl.DataFrame, dict[str, str]]:
    folders = {file: PurePosixPath(file).parts[:-1] for file in files}
    rows = [(file, normal(parts[0])) for file, parts in folders.items() if parts]
    if not rows:
        raise FastbirdError(f"{src} has no labels. Give --metadata, or put each species in its own folder.")
    log.info("Labels from folder names")
    table = pl.DataFrame(rows, schema=["file", "label"], orient="row")
    recordings = labels.metadata(from_frame(table)).with_columns(table["file"])
    return recordings, {file: "not in a species folder" for file, parts in folders.items() if not parts}


def _from_metadata(path: Path, files: Iterable[str]) -> tuple[pl.DataFrame, dict[str, str]]:
    log.info("Labels from %s", path)
    table = read_table(path, labels.KNOWN_COLUMNS)
    if labels.is_timed(table):
        raise FastbirdError(f"{path} has times. --metadata takes a table with one row for each recording.")
    rows, matcher = labels.metadata(table), labels.FileMatcher(files)
    matched = pl.Series(
        "file", [matcher.find(*row) for row in rows["file", "primary"].rows()], dtype=pl.String
    )
    if matched.is_null().all():
        raise FastbirdError(f"No row of {path} names one of the audio files. Check --src and --metadata.")
    labels.refuse_shared_matches(dict(zip(rows["file"], matched, strict=True)), str(path))
    if missing := rows["file"].filter(matched.is_null()).to_list():
        log.warning("%d rows of %s have no audio: %s", len(missing), path.name, some(missing))
    rows = rows.with_columns(matched).drop_nulls("file")
    if repeats := rows.height - rows["file"].n_unique():
        log.warning("%d rows of %s repeat a file; further labels become secondary", repeats, path.name)
    recordings = rows.group_by("file", maintain_order=True).agg(
        pl.exclude("secondary").first(),
        pl.concat_list("primary", "secondary").explode().alias("secondary"),
    )
    listed = set(recordings["file"])
    return recordings.select(rows.columns), {
        file: f"no row in {path.name}" for file in files if file not in listed
    }
