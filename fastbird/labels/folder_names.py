"""Labels from folder names, with BirdNET's conventions for training folders and reviewed clips."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from fastbird.files.tables import normal
from fastbird.labels.metadata import NO_BIRD
from fastbird.labels.taxonomy import Names

_NO_CLASS = {"noise", "other", "background", "silence", NO_BIRD}
_VERDICTS = {"positive": "", "negative": "-"}
_REVIEW_CLIP = r"[\d.]+_\d+_(.+)_[\d.]+s_[\d.]+s"


def from_folders(files: Iterable[str], root_name: str, names: Names) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Rows of file, primary, secondary, absent and source; and why the other files are left out."""
    placed = {file: _species_and_verdict(PurePosixPath(normal(file)).parts[:-1], root_name) for file in files}
    under_review = {species for species, verdict in placed.values() if verdict is not None}
    rows = []
    left_out = {}
    for file, (species, verdict) in placed.items():
        if species is None:
            left_out[file] = "not in a species folder"
            continue
        clip = re.fullmatch(_REVIEW_CLIP, PurePosixPath(file).stem)
        if verdict is None and clip and under_review:
            left_out[file] = "not reviewed yet"
            continue
        parts = [species] if names.find(species) else [part.strip() for part in species.split(",")]
        labels = [(verdict or "") + part for part in parts if part.casefold() not in _NO_CLASS]
        present = [names.find(label) or label for label in labels if label and label[0] != "-"]
        absent = [names.find(label[1:]) or label[1:] for label in labels if label[:1] == "-"]
        rows.append(
            {
                "file": file,
                "primary": present[0] if present else None,
                "secondary": present[1:],
                "absent": absent,
                "source": clip[1] if clip else None,  # clips of one recording share a fold
            }
        )
    return rows, left_out


def _species_and_verdict(folders: tuple[str, ...], root_name: str) -> tuple[str | None, str | None]:
    verdicts = [_VERDICTS[name.casefold()] for name in folders if name.casefold() in _VERDICTS]
    others = [name for name in folders if name.casefold() not in _VERDICTS]
    if not verdicts:
        return next(iter(others), None), None
    return next(iter(others), normal(root_name)), verdicts[0]
