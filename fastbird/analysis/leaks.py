"""Finding the scored files that the model trained on."""

import logging
from collections.abc import Mapping
from pathlib import Path

import polars as pl
from tqdm import tqdm

from fastbird.analysis.clips import ScoredAudio
from fastbird.errors import some
from fastbird.files.finding import printable
from fastbird.files.learnt import parse_learnt, path_beside
from fastbird.files.ledger import ledger_path
from fastbird.shards.encode import audio_hash
from fastbird.shards.provenance import completed, has_length, rates_in, were_learnt

log = logging.getLogger(__name__)

_USUAL_RATE = 32_000


def trained_on(scores: Path, files: pl.DataFrame, audio: Mapping[str, ScoredAudio]) -> set[str]:
    """Of the rows of `file`, `seconds` and `catalogue`, by the list that `predict` left beside the scores."""
    listing = path_beside(scores.resolve())
    if not listing.is_file():
        if ledger_path(scores).is_file():
            log.warning("Cannot tell what the model trained on without %s, which predict wrote", listing.name)
        return set()
    learnt = completed(parse_learnt(listing.read_bytes()))
    # A clip's name may hold folders from above the one that was scored.
    paths = pl.col("file").replace({file: printable(sound.path) for file, sound in audio.items()})
    found = set(files["file"].filter(were_learnt(files.with_columns(paths), learnt)))

    lengths = files["file", "seconds"].rows()
    suspects = [file for file, length in lengths if file not in found and has_length(learnt, length)]
    if lost := [file for file in suspects if file not in audio or not audio[file].is_as_scored()]:
        log.warning(
            f"Cannot tell whether the model trained on {len(lost)} files without their audio: {some(lost)}. "
            "Give its folder with --audio"
        )
    for file in tqdm(
        sorted(set(suspects) - set(lost)), "checking for training audio", unit="file", disable=None, delay=2
    ):
        if any(audio_hash(audio[file].path, rate) in learnt for rate in rates_in(learnt) or [_USUAL_RATE]):
            found.add(file)
    return found
