"""Clips to listen to, spread over each species' range of scores, and named as BirdNET names them."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import polars as pl

from fastbird.results.sources import clips


def spread(windows: pl.DataFrame, count: int) -> pl.DataFrame:
    """Of one species' windows, those nearest to `count` scores that lie evenly from its lowest to its highest."""
    if windows.height <= count:
        return windows
    scores, picked = windows["score"].to_numpy().astype(np.float64), []
    for level in np.linspace(scores.max(), scores.min(), count):
        picked.append(int(np.abs(scores - level).argmin()))
        scores[picked[-1]] = np.inf
    return windows[sorted(picked)]


def review_clips(chosen: pl.DataFrame, paths: Mapping[str, Path]) -> Iterator[tuple[str, np.ndarray]]:
    """Each clip's name under the folder, and its samples."""
    numbered = chosen.with_columns(number=pl.int_range(1, pl.len() + 1).over("label"))
    for (file,), rows in numbered.group_by("file", maintain_order=True):
        for at, samples in clips(paths[file], rows["start", "end"].rows()):
            row, stem = rows.row(at, named=True), safe_name(PurePosixPath(file).stem)
            name = f"{row['score']:.3f}_{row['number']}_{stem}_{row['start']:.1f}s_{row['end']:.1f}s.wav"
            yield (f"{safe_name(row['label'])}/{name}", samples / max(1.0, float(np.abs(samples).max(initial=0))))


def safe_name(text: str) -> str:
    """One harmless file name. A checksum keeps apart texts that had to be changed."""
    plain = re.sub(r"[^\w .()'-]|^[ .-]|[ .]$", "_", text).encode()[:120].decode(errors="ignore")
    return plain if plain == text else f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
