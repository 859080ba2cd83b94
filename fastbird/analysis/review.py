"""A folder of clips to review: choosing them, their index, and the verdicts that sorting them gives."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.finding import AUDIO_SUFFIXES, find_files
from fastbird.files.folders import atomic
from fastbird.files.scores import KEY_COLUMNS
from fastbird.files.tables import normal, read_table, write_table
from fastbird.files.times import Zone, later_by, wall_of
from fastbird.labels.folder_names import species_and_verdict
from fastbird.labels.recordings import clip_sources, names_in_clips, safe_name, stems
from fastbird.labels.taxonomy import Names, Taxonomy

log = logging.getLogger(__name__)

Sampling = Literal["scores", "site-day"]

INDEX = "index.csv"
_FURTHER_COLUMNS = ("label", "score", "site", "datetime", "checksum")
_SCORE_BINS = 1000
_CLIP_TIMES = r"_([\d.]+)s_([\d.]+)s$"
_VERDICTS = pl.Schema(
    {
        "clip": pl.String(),
        "label": pl.String(),
        "is_right": pl.Boolean(),
        "file": pl.String(),  # null where the index lacks the clip
        "start": pl.Float64(),
        "end": pl.Float64(),
    }
)


def read_verdicts(folder: Path, taxonomy: Taxonomy, scored: pl.DataFrame) -> pl.DataFrame:
    """The clips in `Positive/` and `Negative/`, each placed in a `scored` file. Those have `file` and `checksum`."""
    files = scored["file"]
    names = Names(taxonomy)
    by_folder = {safe_name(label): label for label in taxonomy}
    index = _by_checksum(_read_index(folder), scored)
    listed = {row["clip"]: row for row in index.to_dicts()}
    rows = []
    for name in find_files(folder, AUDIO_SUFFIXES) if folder.is_dir() else ():
        path = PurePosixPath(normal(name))
        species, verdict = species_and_verdict(path.parts[:-1], folder.resolve().name)
        if species and verdict is not None:
            row = listed.get(f"{species}/{path.name}", {})
            label = by_folder.get(species) or names.find(species) or species
            rows.append((name, label, not verdict, row.get("file"), row.get("start"), row.get("end")))
    verdicts = _by_name(pl.DataFrame(rows, _VERDICTS, orient="row"), files)
    if (lost := verdicts.filter(~pl.col("file").is_in(files.implode()).fill_null(False))).height:
        log.warning(
            "%d sorted clips are of none of the scored files, or of several: %s", len(lost), some(lost["clip"], 2)
        )
    verdicts = verdicts.join(lost, "clip", "anti", maintain_order="left")
    place = "label", "file", "start"
    if (torn := verdicts.filter(pl.col("is_right").n_unique().over(place) > 1)).height:
        raise FastbirdError(f"{folder} has clips that are both Positive and Negative: {some(torn['clip'], 2)}.")
    return verdicts.unique(place, keep="first", maintain_order=True)


def _by_checksum(index: pl.DataFrame, scored: pl.DataFrame) -> pl.DataFrame:
    """Sites share their files' names, and a name changes with the folder that is scored. No file is named ""."""
    if "checksum" not in index.columns or scored["checksum"].is_null().all():
        return index
    same_audio = scored.join(index, "checksum", "semi").group_by("checksum").agg(names="file")
    names = pl.col("names")
    file = (
        pl.when(pl.col("checksum").is_null() | names.list.contains(pl.col("file"))).then("file")
        .when(names.list.len() == 1).then(names.list.first())
        .otherwise(pl.lit(""))
    )  # fmt: skip
    return index.join(same_audio, "checksum", "left").with_columns(file=file)


def _by_name(verdicts: pl.DataFrame, files: pl.Series) -> pl.DataFrame:
    """A clip that the index lacks, such as BirdNET's, has its source and its times in its name."""
    if not verdicts["file"].has_nulls():
        return verdicts
    wanted = set(clip_sources(verdicts["clip"]).drop_nulls())
    owners: dict[str, str | None] = {}
    for file, stem in zip(files, stems(files), strict=True):
        for name in names_in_clips(file, stem) & wanted:
            owners[name] = None if name in owners else file
    times = stems(verdicts["clip"]).str.extract_groups(_CLIP_TIMES).struct.unnest().cast(pl.Float64, strict=False)
    return verdicts.with_columns(
        file=pl.coalesce(
            "file", pl.Series([owners.get(name) for name in clip_sources(verdicts["clip"])], dtype=pl.String)
        ),
        start=pl.coalesce("start", times["1"]),
        end=pl.coalesce("end", times["2"]),
    )


def with_their_windows(verdicts: pl.DataFrame, windows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """For each verdict, the one of the `windows` that it shares most with, if that is half of the shorter."""
    pairs = windows.join(verdicts.rename({"start": "clip_start", "end": "clip_end"}), list(keys))
    shared = pl.min_horizontal("end", "clip_end") - pl.max_horizontal("start", "clip_start")
    shorter = pl.min_horizontal(pl.col("end") - pl.col("start"), pl.col("clip_end") - pl.col("clip_start"))
    pairs = pairs.filter(2 * shared >= shorter).sort(-shared, "start")
    return pairs.unique("clip", keep="first").drop("clip_start", "clip_end").sort("clip")


class ClipChoice:
    """Chooses among detected windows as they pass in batches, and keeps only those that could still be chosen."""

    def __init__(
        self, sampling: Sampling, count: int | None, verdicts: pl.DataFrame, files: pl.DataFrame, zone: Zone | None
    ) -> None:
        self._sampling = sampling
        self._count = count
        self._verdicts = verdicts
        self._places = files.select("file", "site", "utc", "offset")
        self._zone = zone
        self._kept: list[pl.DataFrame] = []
        self._confirmed = self._with_days(verdicts.filter("is_right")).select("label", "site", "day")

    def add(self, windows: pl.DataFrame) -> None:
        windows = windows.select(*KEY_COLUMNS, "label", "score").cast({"file": pl.String, "label": pl.String})
        reviewed = with_their_windows(self._verdicts, windows, ("file", "label"))
        windows = windows.join(reviewed, ["file", "start", "label"], "anti")
        if self._sampling == "site-day":
            windows = self._with_days(windows).join(self._confirmed, ["label", "site", "day"], "anti")
        self._kept = [self._thinned(pl.concat([*self._kept, self._thinned(windows)]))]

    def chosen(self) -> pl.DataFrame:
        (kept,) = self._kept
        if self._sampling == "site-day":
            kept = kept.group_by("label").head(self._count) if self._count else kept
        elif kept.height:
            kept = pl.concat(_across_scores(rows, self._count or 1) for rows in kept.partition_by("label"))
        return kept.select(*KEY_COLUMNS, "label", "score").sort("label", "file", "start")

    def _thinned(self, windows: pl.DataFrame) -> pl.DataFrame:
        if self._sampling == "site-day":
            best_first = windows.drop_nulls(["site", "day"]).sort(-pl.col("score"), "file", "start")
            return best_first.unique(["label", "site", "day"], keep="first", maintain_order=True)
        # Of equal scores, a sample that favours no site.
        shuffled = windows.sort(pl.struct("file", "start").hash())
        return shuffled.filter(
            pl.int_range(pl.len()).over("label", (pl.col("score") * _SCORE_BINS).floor()) < self._count
        )

    def _with_days(self, rows: pl.DataFrame) -> pl.DataFrame:
        wall = wall_of(later_by(pl.col("utc"), pl.col("start")), pl.col("offset"), self._zone)
        return rows.join(self._places, "file").with_columns(day=wall.dt.date()).drop("utc", "offset")


def _across_scores(windows: pl.DataFrame, count: int) -> pl.DataFrame:
    """Of one species' windows, those nearest to `count` scores that lie evenly from its lowest to its highest."""
    if windows.height <= count:
        return windows
    scores = windows["score"].to_numpy().astype(np.float64)
    picked = []
    for level in np.linspace(scores.max(), scores.min(), count):
        picked.append(int(np.abs(scores - level).argmin()))
        scores[picked[-1]] = np.inf
    return windows[picked]


def _read_index(folder: Path) -> pl.DataFrame:
    if not (folder / INDEX).exists():
        return pl.DataFrame(schema=_VERDICTS).select("clip", *KEY_COLUMNS)
    table = read_table(folder / INDEX, ("clip", *KEY_COLUMNS))
    names = {table.text(name).name: name for name in ("clip", *KEY_COLUMNS)}
    names |= {found: name for name in _FURTHER_COLUMNS if (found := table.find(name))}
    times = [table.numbers(table.text(name).name) for name in ("start", "end")]
    scores = [table.with_decimal_points(column) for column in filter(None, [table.find("score")])]
    return table.cells.select(table.columns).with_columns(*times, *scores).rename(names)


def write_index(folder: Path, new_clips: pl.DataFrame) -> None:
    """A row stays while its clip is somewhere in the folder, or if a reviewer has written in a column of their own."""
    earlier = pl.concat([new_clips.clear().cast(pl.String), _read_index(folder).cast(pl.String)], how="diagonal")
    notes = [name for name in earlier.columns if name not in new_clips.columns]
    window = "file", "start", "label"  # for a clip's number changes from round to round
    new_rows = new_clips.cast(pl.String)
    new_rows = new_rows.join(earlier.select(*window, *notes).unique(window), window, "left", maintain_order="left")
    rows = pl.concat([new_rows, earlier.join(new_rows, "clip", "anti").join(new_rows, window, "anti")])
    present = [normal(path.name) for path in find_files(folder, AUDIO_SUFFIXES).values()]
    is_present = pl.col("clip").str.extract("([^/]*)$").str.normalize("NFC").is_in(present)
    with atomic(folder / INDEX) as scratch:
        has_note = (pl.col(name).is_not_null() for name in notes)
        write_table(rows.filter(pl.any_horizontal(is_present, *has_note)).sort("clip"), scratch)
