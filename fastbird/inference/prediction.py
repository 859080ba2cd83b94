"""`predict`: score folders of recordings with an exported model."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
from tqdm import tqdm

from fastbird.audio import find_audio, name_under
from fastbird.errors import FastbirdError
from fastbird.folders import PathLike
from fastbird.inference.model import Model
from fastbird.inference.predictor import Outcome, Predictor, Scorer
from fastbird.scores import read_scores, write_scores

log = logging.getLogger(__name__)

_OUTCOMES = {"file": pl.String, "status": pl.String, "seconds": pl.Float64, "problem": pl.String}


@dataclass(frozen=True)
class Predictions:
    files: pl.DataFrame  # file, status (analysed, partial or skipped), seconds, problem
    path: Path | None = None
    _in_memory: pl.DataFrame | None = field(default=None, repr=False)

    @property
    def scores(self) -> pl.DataFrame:
        """The scores table, read from `path` if it was written there."""
        return read_scores(self.path) if self.path else self._in_memory  # type: ignore[return-value]

    def summary(self) -> dict[str, Any]:
        by_status = {
            status: self.files.filter(status=status)["file"].to_list() for status in ("partial", "skipped")
        }
        analysed = self.files.filter(status="analysed").height
        return {
            "path": str(self.path),
            "analysed": analysed,
            "hours": self.files["seconds"].sum() / 3600,
        } | by_status


def predict(
    paths: PathLike | Iterable[PathLike],
    model: PathLike | Scorer,
    *,
    out: PathLike | None = None,
    hop: float | None = None,
    channel: int | None = None,
    strict: bool = False,
) -> Predictions:
    """Score every window of the audio files in or under `paths`.

    With `out` (.csv or .parquet) the scores stream to that file and memory stays flat. `hop` is in seconds.
    `channel` counts from 1; by default channels are averaged. A file that cannot be read is named and
    skipped; with `strict` it is an error.
    """
    predictor = Predictor(Model(model) if isinstance(model, str | Path) else model, hop, channel)  # type: ignore[arg-type]
    files = named_audio([paths] if isinstance(paths, str | os.PathLike) else paths)
    outcomes: list[Outcome] = []

    def parts() -> Iterator[pl.DataFrame]:
        with tqdm(desc="predict", total=len(files), unit="file", disable=None) as bar:

            def report(outcome: Outcome) -> None:
                outcomes.append(outcome)
                bar.update()
                if outcome.problem and strict:
                    raise FastbirdError(
                        f"{outcome.file}: {outcome.problem}. Fix or remove it, or leave out --strict."
                    )
                if outcome.problem:
                    kept = f"; scored {outcome.seconds:.1f} s" if outcome.seconds else ""
                    log.warning("%s: %s%s", outcome.file, outcome.problem, kept)

            yield from predictor.scores(files, report)
        if all(outcome.status == "skipped" for outcome in outcomes):
            raise FastbirdError("None of the audio files could be read.")

    path, scores = None, None
    if out is None:
        scores = pl.concat(parts())
    else:
        write_scores(parts(), path := Path(out))
    return Predictions(pl.DataFrame(outcomes, _OUTCOMES, orient="row"), path, scores)


def named_audio(paths: Iterable[PathLike]) -> dict[str, Path]:
    """Each file once, named from the deepest folder that holds them all, so that sites stay apart."""
    given = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links keep their own names)
    if missing := [path for path in given if not path.exists()]:
        raise FastbirdError(f"{missing[0]} does not exist.")
    files = [file for path in given for file in (find_audio(path) if path.is_dir() else [path])]
    if not files:
        raise FastbirdError(f"There are no audio files in {', '.join(map(str, given)) or 'an empty list'}.")
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in given]))
    return {name_under(file, root): file for file in files}
