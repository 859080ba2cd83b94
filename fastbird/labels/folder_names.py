"""Labels from folder names, with BirdNET's conventions for training folders and reviewed clips."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl

from fastbird.files.tables import normal
from fastbird.labels.recordings import clip_sources
from fastbird.labels.taxonomy import NO_BIRD, Names

_NO_CLASS = {"noise", "other", "background", "silence", NO_BIRD}
_VERDICTS = {"positive": "", "negative": "-"}


def from_folders(files: Iterable[str], root_name: str, names: Names) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Rows of file, primary, secondary, absent and source; and why the other files are left out."""
    placed = {file: species_and_verdict(PurePosixPath(normal(file)).parts[:-1], root_name) for file in files}
    is_under_review = any(verdict is not None for _, verdict in placed.values())
    sources = clip_sources(pl.Series(list(placed), dtype=pl.String))
    rows = []
    left_out = {}
    for (file, (species, verdict)), source in zip(placed.items(), sources, strict=True):
        if species is None:
            left_out[file] = "not in a species folder"
            continue
        if verdict is None and source and is_under_review:
            left_out[file] = "not reviewed yet"
            continue
        parts = [species] if names.find(species) else [part.strip() for part in species.split(",")]
        labels = [(verdict or "") + part for part in parts if part.casefold() not in _NO_CLASS]
        present = [names.find(label) or label for label in labels if label and label[0] != "-"]
        absent = [names.find(label[1:]) or label[1:] for label in labels if label[:1] == "-"]
        primary = present[0] if present else None
        rows.append({"file": file, "primary": primary, "secondary": present[1:], "absent": absent, "source": source})
    return rows, left_out


def is_reviewed_clip(files: pl.Series) -> pl.Series:
    """Such a clip was checked for the species under review, and for no other."""
    return files.str.contains(r"(?i)(^|/)(positive|negative)/")


def is_review(folder: Path) -> bool:
    """Whether it holds clips to be sorted by verdict."""
    has_verdicts = any(path.name.casefold() in _VERDICTS for depth in ("*/", "*/*/") for path in folder.glob(depth))
    return has_verdicts or ((folder / "index.csv").is_file() and any(folder.rglob("*s_*s.wav")))


def species_and_verdict(folders: tuple[str, ...], root_name: str) -> tuple[str | None, str | None]:
    """The verdict is "" in `Positive/`, "-" in `Negative/`, and otherwise None."""
    verdicts = [_VERDICTS[name.casefold()] for name in folders if name.casefold() in _VERDICTS]
    others = [name for name in folders if name.casefold() not in _VERDICTS]
    if not verdicts:
        return next(iter(others), None), None
    return next(iter(others), normal(root_name)), verdicts[0]
