"""`runs`: finished runs side by side, and their out-of-fold scores pooled. Neither opens any weights."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import polars as pl
from pydantic import ConfigDict

from fastbird.errors import FastbirdError, some
from fastbird.files.folders import MANIFEST, Manifest, PathLike, as_list, inside
from fastbird.files.runs import (
    DEFAULT_RUNS,
    METRICS,
    OUT_OF_FOLD,
    OUT_OF_FOLD_LABELS,
    RUN_FORMAT_VERSION,
    SETUP,
    each_run,
)
from fastbird.files.scores import KEY_COLUMNS, classes_of, read_scores
from fastbird.labels.reading import read_label_table
from fastbird.options import checks_options
from fastbird.recipe.load import flatten
from fastbird.recipe.schema import Recipe

_SCORES = ("roc_auc", "cmap", "padded_cmap")
_CHECKSUM_DIGITS = 8


class _Described(Manifest):
    """The part of a run's manifest that says what was trained, and how well."""

    model_config = ConfigDict(extra="ignore")
    command = "fastbird train"
    while_unfinished = SETUP

    kind: Literal["run"] = "run"
    format_version: int = RUN_FORMAT_VERSION
    identity: dict[str, Any]
    metrics: dict[str, float | None]


@dataclass(frozen=True)
class Comparison:
    table: pl.DataFrame  # run, the settings in which the runs differ, their scores, and minutes

    def summary(self) -> dict[str, Any]:
        return {row.pop("run"): row for row in self.table.to_dicts()}

    def __str__(self) -> str:
        everything: dict[str, Any] = {"tbl_rows": -1, "tbl_cols": -1, "tbl_width_chars": -1, "fmt_str_lengths": 200}
        plain: dict[str, Any] = {"tbl_hide_dataframe_shape": True, "tbl_hide_column_data_types": True}
        with pl.Config(tbl_formatting="NOTHING", float_precision=3, **everything, **plain):
            return str(self.table)


@checks_options()
def runs(paths: PathLike | Iterable[PathLike] = ()) -> Comparison:
    """Compare finished runs: by default, all in `runs/`. Minutes are those of their training steps."""
    given = as_list(paths)
    folders = [Path(path) for path in each_run(given or sorted(DEFAULT_RUNS.glob("*")))]
    folders = list(dict.fromkeys(folder for folder in folders if given or (folder / MANIFEST).exists()))
    if not folders:
        raise FastbirdError(f"There is no finished run in {DEFAULT_RUNS}/. Name the runs' folders.")
    manifests = [_Described.read(folder) for folder in folders]
    settings = [_settings(manifest.identity) for manifest in manifests]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if len({own.get(key) for own in settings}) > 1]
    rows = [
        {"run": str(folder)}
        | {key: own.get(key) for key in differing}
        | {name: manifest.metrics.get(name) for name in _SCORES}
        | {"minutes": _minutes(folder, int(own["batch_size"]))}
        for folder, manifest, own in zip(folders, manifests, settings, strict=True)
    ]
    return Comparison(pl.DataFrame(rows, infer_schema_length=None))


def _settings(identity: dict[str, Any]) -> dict[str, str]:
    recipe = Recipe.model_validate_json(json.dumps(identity["recipe"]))  # which fills in keys that are newer
    values = {"fold": identity["fold"], "seed": identity["seed"]} | flatten(recipe.model_dump(mode="json"))
    values = {key: value for key, value in values.items() if not key.endswith(f".{value}.kind")}  # the key says it
    inputs = {name: value[:_CHECKSUM_DIGITS] for name, value in identity["inputs"].items()}
    return {key: "none" if value is None else str(value) for key, value in values.items()} | inputs


def _minutes(folder: Path, batch_size: int) -> float:
    epochs = pl.read_ndjson(inside(folder, METRICS).read_bytes(), infer_schema_length=None)
    steps = pl.col("step").diff().fill_null(pl.col("step"))
    return epochs.select((steps * batch_size / pl.col("rows_per_s")).sum() / 60).item()


def pooled_out_of_fold(paths: Sequence[PathLike]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The runs' scores and their labels. Runs that hold out the same rows are averaged, as an ensemble would be."""
    folders = [Path(path) for path in each_run(paths)]
    identities = [_Described.read(folder).identity for folder in folders]
    if len({_validated_on(identity["inputs"]) for identity in identities}) > 1:
        raise FastbirdError(f"{some(folders)} validated on different shard sets, so their rows do not fit together.")
    tables = [read_scores(inside(folder, OUT_OF_FOLD)) for folder in folders]
    if unvalidated := [folder for folder, table in zip(folders, tables, strict=True) if table.is_empty()]:
        raise FastbirdError(f"{some(unvalidated)} held nothing out. Train with --fold all, or predict other audio.")
    if len({tuple(classes_of(table)) for table in tables}) > 1:
        raise FastbirdError(f"{some(folders)} differ in their classes.")
    if len({identity["recipe"]["plan"]["seconds"] for identity in identities}) > 1:
        raise FastbirdError(f"{some(folders)} score windows of different lengths. Evaluate them apart.")
    scores = pl.concat(tables).group_by(KEY_COLUMNS, maintain_order=True).mean()
    labels = [read_label_table(inside(folder, OUT_OF_FOLD_LABELS)) for folder in folders]
    return scores, pl.concat([table.cells.select(table.columns) for table in labels], how="diagonal").unique()


def _validated_on(inputs: dict[str, str]) -> str:
    return next((value for name, value in inputs.items() if name.startswith("validation set")), inputs["data"])
