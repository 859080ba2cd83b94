"""Finding the audio behind a scores table, and cutting clips from it to review."""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import polars as pl

from fastbird.audio.reader import AudioFile
from fastbird.errors import FastbirdError, UnreadableAudioError
from fastbird.files.finding import named_audio
from fastbird.files.folders import PathLike
from fastbird.files.scores import ledger_path
from fastbird.files.tables import normal, read_table
from fastbird.labels.matching import match_files

log = logging.getLogger(__name__)

CLIP_RATE = 48_000


def audio_paths(files: Iterable[str], scores: object, audio: PathLike | None) -> dict[str, Path]:
    """The scored files that can be found: under the folder `audio`, or else where the scores' ledger says."""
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


def pick_across_scores(windows: pl.DataFrame, count: int) -> pl.DataFrame:
    """Of one species' windows, those nearest to `count` scores that lie evenly from its lowest to its highest."""
    if windows.height <= count:
        return windows
    scores = windows["score"].to_numpy().astype(np.float64)
    picked = []
    for level in np.linspace(scores.max(), scores.min(), count):
        picked.append(int(np.abs(scores - level).argmin()))
        scores[picked[-1]] = np.inf
    return windows[sorted(picked)]


def review_clips(chosen: pl.DataFrame, paths: Mapping[str, Path]) -> Iterator[tuple[str, np.ndarray]]:
    """Each clip's name under the folder, and its samples."""
    numbered = chosen.with_columns(number=pl.int_range(1, pl.len() + 1).over("label"))
    for (file,), rows in numbered.group_by("file", maintain_order=True):
        for at, samples in clips(paths[file], rows["start", "end"].rows()):
            row = rows.row(at, named=True)
            stem = safe_name(PurePosixPath(file).stem)
            name = f"{row['score']:.3f}_{row['number']}_{stem}_{row['start']:.1f}s_{row['end']:.1f}s.wav"
            yield (f"{safe_name(row['label'])}/{name}", samples / max(1.0, float(np.abs(samples).max(initial=0))))


def safe_name(text: str) -> str:
    """One harmless file name. A checksum keeps apart texts that had to be changed."""
    plain = re.sub(r"[^\w .()'-]|^[ .-]|[ .]$", "_", text).encode()[:120].decode(errors="ignore")
    return plain if plain == text else f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
