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
from fastbird.inference.postprocess import decided
from fastbird.inference.predictor import Outcome
from fastbird.inference.scorer import ROW_SECONDS
from fastbird.labels.metadata import NO_BIRD
from fastbird.recipe.postprocessing import PostprocessSpec
from fastbird.tables import read_table, read_text

log = logging.getLogger(__name__)


class _Row(NamedTuple):
    row_id: str
    file: str | None
    window: int | None  # None for the whole file
    species: str | None = None


class Form:
    """One column for each class (2023 on), `birds` (2020 and 2021), or `target` for each species (2022)."""

    def __init__(self, sample: Path | None, classes: Sequence[str]) -> None:
        self._classes, self._columns = list(classes), list(classes)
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
            self.kind, scored = "target", sample.with_name("scored_birds.json")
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
        """`scores` are [windows, C] by file. A row that was not scored holds no bird."""
        own, listed = self._own_rows(outcomes), self._listed_rows([outcome.file for outcome in outcomes])
        # Outside scoring, the sample has only a few example rows.
        whole = {row.file for row in listed if row.window is None}  # one row can stand for a file, as in 2020
        covered = sum(row.file is not None for row in listed) + sum(row.file in whole for row in own)
        is_complete = 2 * covered > len(own) or not own
        rows = listed if is_complete else own
        values, unscored = np.zeros((len(rows), len(self._classes) + 1), np.float32), np.ones(len(rows), bool)
        for at, row in enumerate(rows):
            if row.file and row.file in scores and (row.window or 0) < len(heard := scores[row.file]):
                values[at, :-1], unscored[at] = (heard.max(axis=0) if row.window is None else heard[row.window], False)
        if unscored.any():
            log.warning("%d of %d rows have no audio behind them, and say no bird", unscored.sum(), len(rows))

        numbers = {name: at for at, name in enumerate(self._classes)}
        table = pl.DataFrame({"row_id": [row.row_id for row in rows]}, {"row_id": pl.String})
        if self.kind == "probabilities":
            columns = values[:, [numbers.get(name, -1) for name in self._columns]]
            return table.hstack(pl.from_numpy(columns, schema=self._columns, orient="row"))
        found = decided(values, steps) & ~unscored[:, None]
        found[:, -1] = False
        if self.kind == "target":
            answers = [str(found[at, numbers.get(row.species or "", -1)]) for at, row in enumerate(rows)]
        else:
            answers = [" ".join(self._classes[at] for at in np.flatnonzero(row)) or NO_BIRD for row in found]
        return table.with_columns(pl.Series(self.kind, answers, pl.String))

    def _name(self, file: str) -> str:
        stem = PurePosixPath(file).stem
        return re.sub(r"_\d{8}$", "", stem) if self.kind == "birds" else stem  # 2021 leaves out the date

    def _own_rows(self, outcomes: Sequence[Outcome]) -> list[_Row]:
        """A sliver at the end of a file gets no row. A file that was not read whole gets the usual number."""
        counts = {one.file: max(1, round(one.seconds / ROW_SECONDS)) for one in outcomes if one.status == "analysed"}
        usual = statistics.mode(counts.values()) if counts else 0
        species: Sequence[str | None] = self._columns if self.kind == "target" else [None]
        return [
            _Row(
                "_".join(filter(None, (self._name(one.file), name, str(ROW_SECONDS * (window + 1))))),
                one.file,
                window,
                name,
            )
            for one in outcomes
            for name in species
            for window in range(counts.get(one.file, max(usual, round(one.seconds / ROW_SECONDS))))
        ]

    def _listed_rows(self, files: Sequence[str]) -> list[_Row]:
        by_name, rows = {self._name(file): file for file in files}, []
        for row_id in self._row_ids:
            text = row_id if self.kind != "birds" else re.sub(r"^site_\d_", "", row_id)  # as in 2020
            name, _, end = text.rpartition("_")
            name, _, species = name.rpartition("_") if self.kind == "target" else (name, "", None)
            if end.isdecimal() and int(end) >= ROW_SECONDS and name in by_name:
                rows.append(_Row(row_id, by_name[name], int(end) // ROW_SECONDS - 1, species))
            else:
                rows.append(_Row(row_id, by_name.get(text), None))
        return rows
