"""Finding the audio behind a scores table, and cutting clips from it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fastbird.audio import AudioFile
from fastbird.audio_files import named_audio
from fastbird.errors import FastbirdError, UnreadableAudioError
from fastbird.folders import PathLike
from fastbird.labels.matching import match_files
from fastbird.scores import ledger_path
from fastbird.tables import normal, read_table

log = logging.getLogger(__name__)

CLIP_RATE = 48_000


def audio_paths(files: Iterable[str], scores: object, audio: PathLike | None) -> dict[str, Path]:
    """Under the folder `audio`, or else where the ledger beside the `scores` file says. Others are left out."""
    if audio is not None:
        paths = named_audio([audio])
        found = {name: paths[file] for name, file in match_files(files, paths, "the scores").items() if file}
        if not found:
            raise FastbirdError(f"{audio} holds none of the scored files.")
        return found
    if not (isinstance(scores, str | Path) and ledger_path(Path(scores)).is_file()):
        return {}
    ledger = read_table(ledger_path(Path(scores)), ["file", "path"], exact=True)
    listed = dict(zip(map(normal, ledger.text("file")), ledger.text("path"), strict=True))
    return {file: Path(path) for file in files if (path := listed.get(normal(file.strip())))}


def clips(path: Path, times: Sequence[tuple[float, float]]) -> Iterator[tuple[int, np.ndarray]]:
    """Each clip with its place in `times`, in one pass that ends with the last of them."""
    waiting = {
        at: (round(start * CLIP_RATE), round(end * CLIP_RATE), list[np.ndarray]())
        for at, (start, end) in enumerate(times)
    }
    position = 0
    try:
        for block in AudioFile(path, CLIP_RATE):
            for at, (first, last, pieces) in list(waiting.items()):
                if first < position + len(block):
                    pieces.append(block[max(0, first - position) : last - position].copy())
                if last <= position + len(block) and pieces:
                    yield at, np.concatenate(waiting.pop(at)[2])
            position += len(block)
            if not waiting:
                return
    except UnreadableAudioError as error:
        log.warning("No clips from %s: %s", path, error)
    yield from ((at, np.concatenate(pieces)) for at, (_, _, pieces) in waiting.items() if pieces)
