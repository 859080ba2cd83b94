"""Whether a model has learnt from a recording: by its samples, its catalogue number, or a clip that was cut from it.

A list of what was learnt has an entry for each of those. It also has the lengths and rates of its recordings, which say
what is worth decoding to compare. Names are hashed, since the list goes wherever the model does.
"""

import hashlib
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

import numpy as np
import polars as pl

from fastbird.errors import FastbirdError
from fastbird.files.folders import MANIFEST
from fastbird.labels.recordings import catalogue_numbers, clip_sources, names_in_clips, stems
from fastbird.shards.shardset import DEFAULT_ROOT, ShardSet

_ANY_LENGTH = "length:any"  # some recordings are known by their samples alone


def entries_of(index: pl.DataFrame, sample_rate: int) -> set[str]:
    """What learning from these recordings adds to a list."""
    entries = {rate_entry(sample_rate), *index["audio_hash"], *_catalogue_entries(index).drop_nulls()}
    entries |= {_length_entry(samples / sample_rate) for samples in index["samples"].unique()}
    for source, names in _names(index["file"]):
        entries |= {_entry("clip-of", source)} if source else {_entry("named", name) for name in names}
    return entries


def were_learnt(recordings: pl.DataFrame, learnt: Set[str]) -> np.ndarray:
    """For rows of `file`, and of `catalogue` and `audio_hash` where those are known."""
    found = _catalogue_entries(recordings).is_in(list(learnt)).fill_null(False).to_numpy().copy()
    if "audio_hash" in recordings.columns:
        found |= recordings["audio_hash"].is_in(list(learnt)).to_numpy()
    for at, (source, names) in enumerate(_names(recordings["file"])):
        related = [_entry("clip-of", name) for name in ([source] if source else names)]
        related += [_entry("named", source)] if source else []
        found[at] |= not learnt.isdisjoint(related)
    return found


def rate_entry(sample_rate: int) -> str:
    return f"rate:{sample_rate}"


def rates_in(learnt: Set[str]) -> list[int]:
    return [int(entry.removeprefix("rate:")) for entry in learnt if entry.startswith("rate:")]


def has_length(learnt: Set[str], seconds: float) -> bool:
    """Whether any learnt recording may be this long."""
    return _ANY_LENGTH in learnt or any(_length_entry(seconds + off) in learnt for off in (-0.01, 0, 0.01))


def completed(learnt: Iterable[str], near: Iterable[Path] = ()) -> frozenset[str]:
    """Format 1 listed samples alone. The rest is recovered from the shard sets in `shards/` and beside those `near`."""
    entries = set(learnt)
    if not entries or (_ANY_LENGTH not in entries and any(entry.startswith("length:") for entry in entries)):
        return frozenset(entries)
    unplaced = {entry for entry in entries if ":" not in entry}
    for data in _sets_in({DEFAULT_ROOT, *(path.resolve().parent for path in near)}):
        rows = data.index.filter(pl.col("audio_hash").is_in(list(entries)))
        entries |= entries_of(rows, data.manifest.sample_rate) if rows.height else set()
        unplaced -= set(rows["audio_hash"])
    return frozenset(entries | {_ANY_LENGTH} if unplaced else entries - {_ANY_LENGTH})


def _sets_in(folders: Set[Path]) -> Iterator[ShardSet]:
    for manifest in sorted({path.resolve() for folder in folders for path in folder.glob(f"*/{MANIFEST}")}):
        try:
            yield ShardSet(manifest.parent)
        except (FastbirdError, OSError):  # a run, a model, or a set that cannot be opened
            continue


def _catalogue_entries(recordings: pl.DataFrame) -> pl.Series:
    numbers = catalogue_numbers(recordings["file"])
    return "catalogue:" + (numbers.fill_null(recordings["catalogue"]) if "catalogue" in recordings.columns else numbers)


def _names(files: pl.Series) -> Iterator[tuple[str | None, set[str]]]:
    """Each file's source if it is a clip, and what its own clips may call it."""
    for file, stem, source in zip(files, stems(files), clip_sources(files), strict=True):
        yield source, names_in_clips(file, stem)


def _entry(kind: str, name: str) -> str:
    return f"{kind}:{hashlib.blake2b(name.casefold().encode(), digest_size=8).hexdigest()}"


def _length_entry(seconds: float) -> str:
    return f"length:{seconds:.2f}"
