"""`predict`: score folders of recordings."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import PositiveFloat, PositiveInt

import fastbird
from fastbird.errors import FastbirdError
from fastbird.files.finding import named_audio, printable
from fastbird.files.folders import PathLike, as_list
from fastbird.files.learnt import path_beside, write_learnt
from fastbird.files.outputs import claimed
from fastbird.files.scores import embeddings_frame, ledger_path, read_scores, scores_frame, write_parts
from fastbird.files.tables import write_table
from fastbird.models.exported import Blend
from fastbird.models.opening import open_scorer
from fastbird.models.scorer import Scorer
from fastbird.options import checks_options
from fastbird.prediction.kaggle_submission import submit
from fastbird.prediction.predictor import Outcome, Predictor
from fastbird.prediction.resume import Progress, kept_progress

log = logging.getLogger(__name__)

_LEDGER = {"file": pl.String, "status": pl.String, "seconds": pl.Float64, "problem": pl.String}
_ROWS_A_PART = 4096


@dataclass(frozen=True)
class Predictions:
    files: pl.DataFrame  # the ledger: file, status (analysed, partial or skipped), seconds, problem, path
    path: Path | None = None
    _in_memory: pl.DataFrame | None = field(default=None, repr=False)

    @property
    def scores(self) -> pl.DataFrame:
        """The scores table or the submission."""
        return read_scores(self.path) if self._in_memory is None else self._in_memory  # type: ignore[arg-type]

    def summary(self) -> dict[str, Any]:
        problems = {status: self.files.filter(status=status)["file"].to_list() for status in ("partial", "skipped")}
        analysed = self.files.filter(status="analysed").height
        hours = self.files["seconds"].sum() / 3600
        return {"path": str(self.path), "analysed": analysed, "hours": hours} | problems


@checks_options()
def predict(
    paths: PathLike | Iterable[PathLike],
    model: PathLike | Scorer,
    *,
    out: PathLike | None = None,
    hop: float | None = None,
    channel: PositiveInt | None = None,
    embeddings: PathLike | None = None,
    device: str | None = None,
    strict: bool = False,
    format: Literal["scores", "kaggle"] = "scores",
    sample: PathLike | None = None,
    blend: Blend | None = None,
    minutes: PositiveFloat | None = None,
) -> Predictions:
    """Score every window of the audio files in or under `paths`, with an exported model or a run.

    With `out` (.csv or .parquet) memory stays flat, a ledger is written beside it, and the same call carries on
    after a kill. `hop` is in seconds. `channel` counts from 1; by default channels are averaged. A file that
    cannot be read is named and skipped; with `strict` it is an error. The last three are for submissions.
    """
    given = [Path(path) for path in as_list(paths)]
    out = Path(out) if out else None
    embeddings = Path(embeddings) if embeddings else None
    _check(format, out, embeddings, hop, any(option is not None for option in (sample, blend, minutes)))
    scorer = open_scorer(model, device)
    files = named_audio(given)
    if format == "kaggle":
        table, outcomes = submit(given, files, scorer, out, sample, blend, minutes, channel, strict)
        return Predictions(_ledger(outcomes, files), out, table)
    if not files:
        raise FastbirdError(f"There are no audio files in {', '.join(map(str, given))}.")

    keep = ["probabilities", *(["embeddings"] if embeddings else [])]
    predictor = Predictor(scorer, hop, keep)
    with ExitStack() as stack:
        targets = [path for path in (out, out and ledger_path(out), embeddings) if path]
        receipts = {path: stack.enter_context(claimed(path)) for path in targets}
        for path, receipt in receipts.items():
            receipt.require_replaceable(path)
        settings = ascii((fastbird.__version__, scorer.identity, predictor.hop, channel, keep))
        progress = stack.enter_context(kept_progress(out, settings))
        _score_new(files, predictor, progress, channel, strict)
        ledger = _ledger(map(progress.outcome, files), files)
        if (ledger["status"] == "skipped").all():
            raise FastbirdError("None of the audio files could be read.")

        for written in filter(None, (out, embeddings)):
            write_learnt(path_beside(written), scorer.learnt)
        if embeddings:
            with receipts[embeddings].writing(embeddings) as scratch:
                write_parts(
                    (embeddings_frame(*part) for part in _parts(files, progress, "embeddings")), scratch, ".parquet"
                )
        scores = (scores_frame(*part, scorer.classes) for part in _parts(files, progress, "probabilities"))
        if out is None:
            return Predictions(ledger, None, pl.concat(scores))
        with receipts[out].writing(out) as scratch, receipts[ledger_path(out)].writing(ledger_path(out)) as listing:
            write_parts(scores, scratch, out.suffix.lower())
            write_table(ledger, listing)
    return Predictions(ledger, out)


def _check(format: str, out: Path | None, embeddings: Path | None, hop: float | None, for_kaggle: bool) -> None:
    suffixes = (".csv",) if format == "kaggle" else (".csv", ".parquet")
    for is_wrong, remedy in (
        (out and out.suffix.lower() not in suffixes, f"--out must end in {' or '.join(suffixes)}."),
        (embeddings and embeddings.suffix.lower() != ".parquet", "--embeddings must end in .parquet."),
        (out and out == embeddings, "--out and --embeddings must be different files."),
        (format == "kaggle" and (hop or embeddings), "--format kaggle takes neither --hop nor --embeddings."),
        (format != "kaggle" and for_kaggle, "--sample, --blend and --minutes go with --format kaggle."),
    ):
        if is_wrong:
            raise FastbirdError(remedy)


def _score_new(
    files: Mapping[str, Path], predictor: Predictor, progress: Progress, channel: int | None, strict: bool
) -> None:
    stamps = {name: progress.stamp(path) for name, path in files.items()}
    new = [name for name in files if not progress.has(name, stamps[name])]
    if done := len(files) - len(new):
        log.info("Carrying on after %d finished files", done)
    for scored in predictor.score_files({name: files[name] for name in new}, channel, strict, done):
        progress.add(scored, stamps[scored.outcome.file])
    progress.commit()


def _parts(
    files: Iterable[str], progress: Progress, output: str
) -> Iterator[tuple[Sequence[tuple[str, float, float]], np.ndarray]]:
    rows: list[tuple[str, float, float]] = []
    values: list[np.ndarray] = []
    for file in files:
        for times, piece in progress.pieces(file, output):
            if len(rows) >= _ROWS_A_PART:
                yield rows, np.concatenate(values)
                rows = []
                values = []
            rows += [(file, start, end) for start, end in times.tolist()]
            values.append(piece)
    yield rows, np.concatenate(values)


def _ledger(outcomes: Iterable[Outcome], files: Mapping[str, Path]) -> pl.DataFrame:
    ledger = pl.DataFrame(list(outcomes), _LEDGER, orient="row")
    return ledger.with_columns(path=pl.Series([printable(files[name]) for name in ledger["file"]], dtype=pl.String))
