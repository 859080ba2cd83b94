"""`predict`: score folders of recordings."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import PositiveFloat, PositiveInt

import fastbird
from fastbird.errors import FastbirdError, report_problem, some
from fastbird.files.finding import Listing, list_audio, name_under, printable
from fastbird.files.folders import PathLike, as_list
from fastbird.files.learnt import path_beside, write_learnt
from fastbird.files.ledger import NOT_FOUND, ledger_of, ledger_path, read_ledger, shortfalls
from fastbird.files.outputs import claimed, earlier_names
from fastbird.files.parts import Part
from fastbird.files.scored_with import ScoredWith, note_beside
from fastbird.files.scores import embeddings_frame, read_scores, scores_frame, write_parts
from fastbird.files.tables import write_table
from fastbird.files.times import Zone
from fastbird.labels.knowledge import TOUCHING_SECONDS
from fastbird.labels.sites import sites_of
from fastbird.models.exported import Blend
from fastbird.models.opening import open_scorer
from fastbird.models.scorer import Scorer
from fastbird.options import checks_options
from fastbird.prediction.kaggle_submission import submit
from fastbird.prediction.placing import sites_in, warn_if_placed_anew, with_times
from fastbird.prediction.predictor import Predictor
from fastbird.prediction.resume import Progress, kept_progress, stamp_of
from fastbird.shards.provenance import rate_entry

log = logging.getLogger(__name__)

_ROWS_A_PART = 4096


@dataclass(frozen=True)
class Predictions:
    files: pl.DataFrame  # the ledger
    path: Path | None = None
    _in_memory: pl.DataFrame | None = field(default=None, repr=False)

    @property
    def scores(self) -> pl.DataFrame:
        """The scores table or the submission."""
        return read_scores(self.path) if self._in_memory is None else self._in_memory  # type: ignore[arg-type]

    def summary(self) -> dict[str, Any]:
        analysed = self.files.filter(status="analysed").height
        hours = self.files["seconds"].sum() / 3600
        unknown = {"unknown_times": _with_scores(self.files)["datetime"].null_count() or None}
        return {"path": str(self.path), "analysed": analysed, "hours": hours} | unknown | shortfalls(self.files)


@checks_options()
def predict(
    paths: PathLike | Iterable[PathLike],
    model: PathLike | Scorer,
    *,
    out: PathLike | None = None,
    hop: float | None = None,
    channel: PositiveInt | None = None,
    embeddings: PathLike | None = None,
    species: PathLike | Iterable[str] | None = None,
    label_file: PathLike | None = None,
    device: str | None = None,
    strict: bool = False,
    site: PathLike | None = None,
    timezone: str | None = None,
    part: str | None = None,
    format: Literal["scores", "kaggle"] = "scores",
    sample: PathLike | None = None,
    blend: Blend | None = None,
    minutes: PositiveFloat | None = None,
) -> Predictions:
    """Score every window of the audio files in or under `paths`, with an exported model, a run or BirdNET.

    With `out` (.csv or .parquet) memory stays flat, a ledger is written beside it, and the same call scores only
    the files that are new. `hop` is in seconds. `channel` counts from 1; by default channels are averaged. A file that
    cannot be read is named and skipped; with `strict` it is an error.
    `species` keeps only their columns. `label_file` is BirdNET's, where it is not beside the model. `site` is the
    rule for each file's site, and `timezone` the zone of clocks that state none. `part`, as in "2/8", scores that
    share of the files, into a table that is named after `out`. The last three are for submissions.
    """
    given = [Path(path) for path in as_list(paths)]
    share = Part.parse(part or "1/1")
    zone = Zone.named(timezone) if timezone else None
    out = share.path(Path(out)) if out else None
    embeddings = share.path(Path(embeddings)) if embeddings else None
    _check(
        format,
        out,
        embeddings,
        any((hop, species, site, timezone, part)),
        any(option is not None for option in (sample, blend, minutes)),
    )
    scorer = open_scorer(model, device, label_file)
    whole = list_audio(given)
    listing = whole.only(share.has)
    for name, (_, problem) in listing.problems.items():
        report_problem(name, problem, strict)
    if format == "kaggle":
        table, outcomes = submit(given, listing.audio, scorer, out, sample, blend, minutes, channel, strict)
        rows = [(*outcome, printable(listing.audio[outcome.file]), channel, None) for outcome in outcomes]
        return Predictions(ledger_of(rows), out, table)
    if not (whole.audio or whole.problems):
        raise FastbirdError(f"There are no audio files in {', '.join(map(str, given))}.")

    sites_of(pl.Series(list(whole.audio), dtype=pl.String), site, whole.root.name)  # so that a wrong rule stops it now
    keep = ["probabilities", *(["embeddings"] if embeddings else [])]
    predictor = Predictor(scorer, hop, keep, species=species)
    with ExitStack() as stack:
        targets = [path for path in (out, out and ledger_path(out), embeddings) if path]
        receipts = {path: stack.enter_context(claimed(path)) for path in targets}
        for path, receipt in receipts.items():
            receipt.require_replaceable(path)
        settings = (
            fastbird.__version__,
            scorer.identity,
            predictor.classes,
            scorer.postprocess,
            predictor.hop,
            channel,
            keep,
        )
        progress = stack.enter_context(kept_progress(out, ascii(settings)))
        earlier = _with_scores(read_ledger(out if out and out.exists() else None))
        _score_new(listing.audio, predictor, progress, channel, strict)
        ledger = _ledger(listing, given, earlier, progress, channel, targets)
        ledger = with_times(ledger, earlier, listing, zone).with_columns(sites_in(ledger, whole, site))
        warn_if_placed_anew(ledger, earlier)
        if _with_scores(ledger).is_empty() and share.of == 1:
            if out and not out.exists():
                with receipts[ledger_path(out)].writing(ledger_path(out)) as scratch:
                    write_table(ledger, scratch)
            raise FastbirdError("None of the audio files could be read.")

        if out and (dropped := _not_scored_again(earlier, _with_scores(ledger))).height:
            _set_aside(out, embeddings, dropped)
        for table_path in filter(None, (out, embeddings)):
            _note_of(scorer).write(table_path)
            write_learnt(path_beside(table_path), scorer.learnt and {*scorer.learnt, rate_entry(scorer.sample_rate)})
        if embeddings:
            with receipts[embeddings].writing(embeddings) as scratch:
                parts = (embeddings_frame(*part) for part in _parts(ledger, progress, "embeddings", 1))
                write_parts(parts, scratch, ".parquet")
        scores = (
            scores_frame(*part, predictor.classes)
            for part in _parts(ledger, progress, "probabilities", len(predictor.classes))
        )
        if out is None:
            return Predictions(ledger, None, pl.concat(scores))
        with receipts[out].writing(out) as scratch, receipts[ledger_path(out)].writing(ledger_path(out)) as beside:
            write_parts(scores, scratch, out.suffix.lower())
            write_table(ledger, beside)
    return Predictions(ledger, out)


def _check(format: str, out: Path | None, embeddings: Path | None, for_tables: bool, for_kaggle: bool) -> None:
    suffixes = (".csv",) if format == "kaggle" else (".csv", ".parquet")
    for is_wrong, remedy in (
        (out and out.suffix.lower() not in suffixes, f"--out must end in {' or '.join(suffixes)}."),
        (embeddings and embeddings.suffix.lower() != ".parquet", "--embeddings must end in .parquet."),
        (out and out == embeddings, "--out and --embeddings must be different files."),
        (
            format == "kaggle" and (for_tables or embeddings),
            "--format kaggle takes no option that is for a scores table.",
        ),
        (format != "kaggle" and for_kaggle, "--sample, --blend and --minutes go with --format kaggle."),
    ):
        if is_wrong:
            raise FastbirdError(remedy)


def _note_of(scorer: Scorer) -> ScoredWith:
    low_hz, high_hz = scorer.band or (0, scorer.sample_rate / 2)
    facts = {"name": scorer.name, "identity": scorer.identity, "sample_rate": scorer.sample_rate}
    return ScoredWith(**facts, low_hz=low_hz, high_hz=high_hz)  # type: ignore[arg-type]


def _score_new(
    files: Mapping[str, Path], predictor: Predictor, progress: Progress, channel: int | None, strict: bool
) -> None:
    stamps = {name: stamp_of(path) for name, path in files.items()}
    new = {name: path for name, path in files.items() if not progress.has(path, stamps[name])}
    if done := len(files) - len(new):
        log.info("Carrying on after %d finished files", done)
    for scored in predictor.score_files(new, channel, strict, done):
        progress.add(files[scored.outcome.file], scored, stamps[scored.outcome.file])
    progress.commit()


def _ledger(
    listing: Listing,
    given: Sequence[Path],
    earlier: pl.DataFrame,
    progress: Progress,
    channel: int | None,
    outputs: Sequence[Path],
) -> pl.DataFrame:
    """Every file under the given folders, and those that had scores there and are out of reach now."""

    def scored(paths: Mapping[str, Path]) -> pl.DataFrame:
        found = [
            (name, key, progress.finished(key)) for name, key in zip(paths, map(printable, paths.values()), strict=True)
        ]
        rows = [(name, *one[:3], key, channel, one.checksum) for name, key, one in found if one]
        return ledger_of(rows).with_columns(silent=pl.Series([one.silent for *_, one in found if one], dtype=pl.String))

    present = scored(listing.audio)
    roots = [Path(os.path.abspath(path)) for path in given]  # noqa: PTH100 (as they are listed)
    gone = [path for path in map(Path, _not_among(earlier, present)["path"]) if any(map(path.is_relative_to, roots))]
    for path in gone:
        progress.note_kept(printable(path), NOT_FOUND)
    progress.commit()
    if (kept := scored({name_under(path, listing.root): path for path in gone})).height:
        log.warning("Keeping the earlier scores of %d files that are not found now: %s", len(kept), some(kept["file"]))

    own = {path.resolve() for path in outputs}
    unread = [(name, "skipped", problem, path) for name, (path, problem) in listing.problems.items()]
    unread += [
        (name, "ignored", "not audio", path) for name, path in listing.others.items() if path.resolve() not in own
    ]
    rows = [(name, status, 0.0, problem, printable(path), None, None) for name, status, problem, path in unread]
    every = pl.concat([present, kept, ledger_of(rows)])
    return every.unique("file", keep="first").sort("file")


def _with_scores(ledger: pl.DataFrame) -> pl.DataFrame:
    return ledger.filter(pl.col("status").is_in(["analysed", "partial"]))


def _not_among(earlier: pl.DataFrame, ledger: pl.DataFrame) -> pl.DataFrame:
    """The earlier files that the ledger has neither at their path nor, moved, at a new one."""
    new = ledger.join(earlier, "path", "anti")
    return earlier.join(ledger, "path", "anti").join(new, "checksum", "anti")


def _not_scored_again(earlier: pl.DataFrame, ledger: pl.DataFrame) -> pl.DataFrame:
    """The earlier files that the ledger lacks, or in whose place it has other audio or less of it."""
    pairs = earlier.join(ledger, "path", suffix="_now")
    is_other = (pl.col("checksum") != pl.col("checksum_now")) & (pl.col("status") == "analysed")
    replaced = pairs.filter(is_other | (pl.col("seconds_now") < pl.col("seconds") - TOUCHING_SECONDS))
    return pl.concat([_not_among(earlier, ledger), replaced.select(earlier.columns)])


def _set_aside(out: Path, embeddings: Path | None, dropped: pl.DataFrame) -> None:
    """Rename a result that holds scores which the new one will not."""
    tables = [path for path in (out, embeddings) if path and path.exists()]
    names = earlier_names(tables)
    for path, aside in zip(tables, names, strict=True):
        for beside in (ledger_path, path_beside, note_beside, Path):
            if beside(path).exists():
                beside(path).rename(beside(aside))
    log.warning(
        f"{out} had scores of {len(dropped)} files that are gone or changed ({some(dropped['file'], 3)}), "
        f"and is kept as {names[0]}"
    )


def _parts(
    ledger: pl.DataFrame, progress: Progress, output: str, width: int
) -> Iterator[tuple[Sequence[tuple[str, float, float]], np.ndarray]]:
    rows: list[tuple[str, float, float]] = []
    values: list[np.ndarray] = []
    for file, path in _with_scores(ledger)["file", "path"].iter_rows():
        for times, piece in progress.pieces(path, output):
            if len(rows) >= _ROWS_A_PART:
                yield rows, np.concatenate(values)
                rows = []
                values = []
            rows += [(file, start, end) for start, end in times.tolist()]
            values.append(piece)
    yield rows, np.concatenate(values or [np.empty((0, width), np.float32)])  # one part of a season may be empty
