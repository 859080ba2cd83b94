"""Scores as the later commands take them: one table or several, in batches, with each file's site and time."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property

import polars as pl

from fastbird.audio.clock import clock_in_name
from fastbird.errors import FastbirdError, some
from fastbird.files.finding import printable
from fastbird.files.folders import PathLike, as_list
from fastbird.files.ledger import LEDGER, NOT_FOUND, read_ledger, warn_of_shortfalls
from fastbird.files.parts import tables_of
from fastbird.files.scored_with import ScoredWith
from fastbird.files.scores import KEY_COLUMNS, checked_scores, classes_of, score_batches
from fastbird.files.times import Zone, as_iso, later_by, offset_in, utc_of
from fastbird.labels.sites import sites_listed, sites_of

log = logging.getLogger(__name__)

Scores = PathLike | Sequence[PathLike] | pl.DataFrame


class Season:
    def __init__(self, scores: Scores, site: PathLike | None = None, timezone: str | None = None) -> None:
        """`site` and `timezone` come before what the ledger says. A time that is known keeps its instant."""
        self._frame = checked_scores(scores, "the table") if isinstance(scores, pl.DataFrame) else None
        self.tables = [] if isinstance(scores, pl.DataFrame) else tables_of(as_list(scores))
        if self._frame is None and not self.tables:
            raise FastbirdError("Name a scores table.")
        ledgers = [read_ledger(table) for table in self.tables]
        self.without_ledger = [table for table, own in zip(self.tables, ledgers, strict=True) if own.is_empty()]
        self._moved = _moved_elsewhere(ledgers)
        kept = (own.filter(~pl.col("file").is_in(moved)) for own, moved in zip(ledgers, self._moved, strict=True))
        self.ledger = pl.concat([pl.DataFrame(schema=LEDGER), *kept])
        warn_of_shortfalls(self.ledger)
        notes = [ScoredWith.read(table) for table in self.tables]
        if len({note.identity for note in notes} - {None}) > 1:
            raise FastbirdError(f"{some(self.tables)} were scored with different models. Predict them with one.")
        self.model = next(iter(notes), ScoredWith())
        zones = [timezone] if timezone else self.ledger["timezone"].drop_nulls().unique().to_list()
        self.zone = Zone.named(zones[0]) if len(zones) == 1 else None
        self._site = site
        read_in = self.ledger.filter(offset_in(pl.col("clock")).is_null())["timezone"].drop_nulls().unique()
        if self.zone and (others := [name for name in read_in if name != self.zone.name]):
            log.info(
                f"Clocks are read in {some(others)}, as predict was told, and results given in {self.zone.name}. "
                "To read them otherwise, predict again, which scores nothing anew"
            )

        batches = self._read()
        if (first := next(batches, None)) is None:
            raise FastbirdError("The scores table has no rows.")
        self.classes = classes_of(first)
        self._first = first if next(batches, None) is None else None  # a small table is read only once

    def batches(self) -> Iterator[pl.DataFrame]:
        """The rows. Each file lies whole in one batch."""
        for batch in self._read() if self._first is None else [self._first]:
            if set(classes_of(batch)) != set(self.classes):
                raise FastbirdError(f"{some(self.tables)} differ in their classes.")
            yield batch.select(*KEY_COLUMNS, *self.classes)

    @cached_property
    def files(self) -> pl.DataFrame:
        """The ledger's columns, `utc`, `offset`, and `scored_seconds` where a file has rows.

        Files come in the order of their rows, and under the names that those give them.
        """
        batches = self._read(keys_only=True) if self._first is None else [self._first]
        ends = pl.concat(
            each.group_by("file", maintain_order=True).agg(scored_seconds=pl.max("end")) for each in batches
        )
        listed = self.ledger.filter(pl.col("status") != "ignored").with_columns(key=_key())
        names = (ends["file"], listed["file"]) if len(self.tables) > 1 else (ends["file"],)
        if (repeated := pl.concat(each.filter(each.is_duplicated()) for each in names)).len():
            raise FastbirdError(
                f"The rows of {some(repeated.unique(maintain_order=True))} lie in several tables, or far apart in one. "
                "Give tables of different files, each sorted by file."
            )
        listed = listed.unique("key", keep="first", maintain_order=True)
        scored = ends.with_columns(key=_key()).join(listed.drop("file"), "key", "left", maintain_order="left")
        unscored = listed.join(scored, "key", "anti", maintain_order="left")
        return self._placed(pl.concat([scored, unscored], how="diagonal").drop("key"))

    @property
    def scored_files(self) -> pl.DataFrame:
        return self.files.drop_nulls("scored_seconds")

    @property
    def sites(self) -> pl.Series:
        """Also those where nothing was recorded."""
        in_ledger = self.files["site"] if self._site else self.ledger["site"]
        listed = pl.Series("site", sites_listed(self._site), pl.String)
        return pl.concat([self.files["site"], in_ledger, listed]).drop_nulls().unique().sort()

    def recordings(self) -> set[str]:
        """What a result is about. Sites share file names and cards share a path, so the checksum counts too."""
        table = printable(self.tables[0].resolve()) if self.tables else ""
        by_path = pl.col("path") + " " + pl.col("checksum").fill_null("None")
        return set(self.scored_files.select(pl.coalesce(by_path, f"{table}/" + pl.col("file"))).to_series())

    def located(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Rows of `file` and `start`, with their `site` and `datetime`."""
        placed = rows.join(self.files.select("file", "site", "utc", "offset"), "file", "left", maintain_order="left")
        placed = placed.with_columns(utc=later_by(pl.col("utc"), pl.col("start")))
        return placed.with_columns(datetime=as_iso(pl.col("utc"), pl.col("offset"), self.zone)).drop("utc", "offset")

    @property
    def name(self) -> str:
        """That of the whole, also for parts."""
        return self.tables[0].stem.partition(".part-")[0] if self.tables else "scores"

    def _placed(self, files: pl.DataFrame) -> pl.DataFrame:
        """A table that is not ours, or is older than these columns, still has its files' names."""
        if files["clock"].is_null().all():
            files = files.with_columns(clock=pl.Series(list(map(clock_in_name, files["file"])), dtype=pl.String))
        has_own_sites = not self._site and files["site"].is_not_null().any()
        # A clock that `predict` read in one zone is not read in another.
        stated = pl.coalesce("datetime", pl.when(pl.col("timezone").is_null()).then("clock"))
        root_name = _roots(files.head(1)).str.extract("([^/]*)/$").item() if self._site else None
        if has_own_sites and len(self.tables) > 1:
            _warn_of_merged_sites(files)
        return files.with_columns(
            site=files["site"] if has_own_sites else sites_of(files["file"], self._site, root_name),
            utc=utc_of(stated, self.zone),
            offset=offset_in(stated),
        )

    def _read(self, keys_only: bool = False) -> Iterator[pl.DataFrame]:
        stored = (
            batch.filter(~pl.col("file").is_in(moved)) if moved else batch
            for table, moved in zip(self.tables, self._moved, strict=True)
            for batch in score_batches(table, keys_only)
        )
        return (batch for batch in (stored if self._frame is None else [self._frame]) if batch.height)


def _key() -> pl.Expr:
    """A file's name as any reading of a table gives it."""
    return pl.col("file").str.strip_chars().str.normalize("NFC")


def _moved_elsewhere(ledgers: Sequence[pl.DataFrame]) -> list[list[str]]:
    """Of each table, the files whose scores it kept, and which another one has under their new name."""
    is_gone = pl.col("problem").str.ends_with(NOT_FOUND).fill_null(False)
    gone = [ledger.filter(is_gone) for ledger in ledgers]
    if len(ledgers) < 2 or not any(map(len, gone)):
        return [[] for _ in ledgers]
    present = pl.concat(ledgers).filter(~is_gone)
    return [files.join(present, "checksum", "semi")["file"].to_list() for files in gone]


def _roots(files: pl.DataFrame) -> pl.Series:
    """The folder that each file was scored under."""
    return files.select(root=pl.col("path").str.strip_suffix(pl.col("file"))).to_series()


def _warn_of_merged_sites(files: pl.DataFrame) -> None:
    roots = files.select("site", _roots(files)).drop_nulls().unique()
    if (merged := roots.filter(pl.col("site").is_duplicated())["site"].unique().sort()).len():
        log.warning(f"{some(merged)} lie under several scored folders, and each counts as one site. See --site")
