"""BirdCLEF's submission forms, filled in the order of the sample submission."""

import json
import logging
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.tables import read_table, read_text
from fastbird.labels.taxonomy import NO_BIRD
from fastbird.models.scorer import ROW_SECONDS
from fastbird.prediction.postprocess import decided
from fastbird.prediction.predictor import Outcome
from fastbird.recipe.postprocessing import PostprocessSpec

log = logging.getLogger(__name__)


class _Row(NamedTuple):
    row_id: str
    file: str | None
    window: int | None  # None for the whole file
    species: str | None = None


class Form:
    """One column for each class (2023 on), `birds` (2020 and 2021), or `target` for each species (2022)."""

    def __init__(self, sample: Path | None, classes: Sequence[str]) -> None:
        self._classes = list(classes)
        self._columns = list(classes)
        self._row_ids: list[str] = []
        self.kind: Literal["probabilities", "birds", "target"] = "probabilities"
        if sample is None:
            log.warning("There is no sample_submission.csv beside the audio; writing the form of 2023 on")
            return
        table = read_table(sample, ["row_id"])
        self._row_ids = table.text("row_id").to_list()
        if table.find("birds"):
            self.kind = "birds"
        elif table.find("target"):
            self.kind = "target"
            scored = sample.with_name("scored_birds.json")
            self._columns = json.loads(read_text(scored)) if scored.is_file() else self._columns
        else:
            self._columns = [name for name in table.columns if name != table.find("row_id")]
        if not set(self._columns) & set(classes):
            raise FastbirdError(f"The model has none of the classes of {sample} ({some(self._columns)}).")
        if missing := [name for name in self._columns if name not in classes]:
            log.warning("The model lacks %d classes of %s, which score 0: %s", len(missing), sample, some(missing))

    def require_distinct(self, files: Iterable[str]) -> None:
        seen: dict[str, str] = {}
        for file in files:
            if (rival := seen.setdefault(self._name(file), file)) != file:
                raise FastbirdError(f"{rival} and {file} would have the same row_id. Rename one.")

    def filled(
        self, outcomes: Sequence[Outcome], scores: Mapping[str, np.ndarray], steps: Sequence[PostprocessSpec]
    ) -> pl.DataFrame:
        """The submission. `scores` are [windows, C] by file. A row that was not scored holds no bird."""
        rows = self._rows(outcomes)
        values, is_scored = self._values(rows, scores)
        if not is_scored.all():
            log.warning("%d of %d rows have no audio behind them, and say no bird", (~is_scored).sum(), len(rows))
        table = pl.DataFrame({"row_id": [row.row_id for row in rows]}, {"row_id": pl.String})
        numbers = {name: at for at, name in enumerate(self._classes)}
        if self.kind == "probabilities":
            columns = values[:, [numbers.get(name, -1) for name in self._columns]]
            return table.hstack(pl.from_numpy(columns, schema=self._columns, orient="row"))
        detected = decided(values, steps) & is_scored[:, None]
        detected[:, -1] = False
        if self.kind == "target":
            answers = [str(detected[at, numbers.get(row.species or "", -1)]) for at, row in enumerate(rows)]
        else:
            answers = [" ".join(self._classes[at] for at in np.flatnonzero(row)) or NO_BIRD for row in detected]
        return table.with_columns(pl.Series(self.kind, answers, pl.String))

    def _rows(self, outcomes: Sequence[Outcome]) -> list[_Row]:
        """The sample's rows if they cover most of the audio. Outside scoring it has only a few examples."""
        from_audio = self._rows_from_audio(outcomes)
        from_sample = self._rows_from_sample([outcome.file for outcome in outcomes])
        whole_files = {row.file for row in from_sample if row.window is None}  # one row for a file, as in 2020
        covered = sum(row.file is not None for row in from_sample) + sum(row.file in whole_files for row in from_audio)
        return from_sample if 2 * covered > len(from_audio) or not from_audio else from_audio

    def _values(self, rows: Sequence[_Row], scores: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Scores [rows, C + 1], whose last column is the 0 of a class that the model lacks; and which rows have any."""
        values = np.zeros((len(rows), len(self._classes) + 1), np.float32)
        is_scored = np.zeros(len(rows), bool)
        for at, row in enumerate(rows):
            windows = scores.get(row.file or "")
            if windows is not None and (row.window or 0) < len(windows):
                values[at, :-1] = windows.max(axis=0) if row.window is None else windows[row.window]
                is_scored[at] = True
        return values, is_scored

    def _name(self, file: str) -> str:
        stem = PurePosixPath(file).stem
        return re.sub(r"_\d{8}$", "", stem) if self.kind == "birds" else stem  # 2021 leaves out the date

    def _rows_from_audio(self, outcomes: Sequence[Outcome]) -> list[_Row]:
        """A row for each window but a last sliver. A file that was not read whole gets the usual number."""
        counts = {one.file: max(1, round(one.seconds / ROW_SECONDS)) for one in outcomes if one.status == "analysed"}
        usual = statistics.mode(counts.values()) if counts else 0
        rows = []
        for outcome in outcomes:
            windows = counts.get(outcome.file, max(usual, round(outcome.seconds / ROW_SECONDS)))
            name = self._name(outcome.file)
            for species in self._columns if self.kind == "target" else [""]:
                prefix = f"{name}_{species}" if species else name
                rows += [_Row(f"{prefix}_{ROW_SECONDS * (at + 1)}", outcome.file, at, species) for at in range(windows)]
        return rows

    def _rows_from_sample(self, files: Sequence[str]) -> list[_Row]:
        by_name = {self._name(file): file for file in files}
        return [self._parse_row_id(row_id, by_name) for row_id in self._row_ids]

    def _parse_row_id(self, row_id: str, by_name: Mapping[str, str]) -> _Row:
        """`<name>_<end second>`, with the species before the second in 2022, or a name alone for a whole file."""
        text = re.sub(r"^site_\d_", "", row_id) if self.kind == "birds" else row_id  # as in 2020
        name, _, end = text.rpartition("_")
        species = None
        if self.kind == "target":
            name, _, species = name.rpartition("_")
        if end.isdecimal() and int(end) >= ROW_SECONDS and name in by_name:
            return _Row(row_id, by_name[name], int(end) // ROW_SECONDS - 1, species)
        return _Row(row_id, by_name.get(text), None)
