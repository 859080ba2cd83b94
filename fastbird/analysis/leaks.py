"""Finding the scored files that the model trained on."""

import logging
from collections.abc import Mapping
from pathlib import Path

import polars as pl
from tqdm import tqdm

from fastbird.analysis.clips import ScoredAudio
from fastbird.errors import some
from fastbird.files.learnt import parse_learnt, path_beside
from fastbird.shards.encode import audio_hash
from fastbird.shards.provenance import completed, has_length, rates_in, were_learnt

log = logging.getLogger(__name__)

_USUAL_RATE = 32_000


def trained_on(scores: Path, seconds: Mapping[str, float], audio: Mapping[str, ScoredAudio]) -> set[str]:
    """Of the files in `seconds`, by the list that `predict` left beside the scores. Without one, none is known."""
    listing = path_beside(scores.resolve())
    if not listing.is_file():
        return set()
    learnt = completed(parse_learnt(listing.read_bytes()))
    files = pl.DataFrame({"file": list(seconds)}, {"file": pl.String})
    found = set(files["file"].filter(were_learnt(files, learnt)))

    suspects = [file for file, length in seconds.items() if file not in found and has_length(learnt, length)]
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
