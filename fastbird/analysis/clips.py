"""Finding the audio behind a scores table, and cutting clips from it to review."""

import io
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import polars as pl
import soundfile

from fastbird.audio.reader import AudioFile
from fastbird.errors import FastbirdError, UnreadableAudioError
from fastbird.files.finding import list_audio
from fastbird.files.folders import PathLike
from fastbird.files.ledger import quick_checksum, rows_by_file
from fastbird.files.tables import normal
from fastbird.labels.matching import match_files
from fastbird.labels.recordings import FOLDER_MARK, safe_name, stems

log = logging.getLogger(__name__)

CLIP_RATE = 48_000


class ScoredAudio(NamedTuple):
    path: Path
    channel: int | None = None
    checksum: str | None = None  # from the ledger

    def is_as_scored(self) -> bool:
        found = quick_checksum(self.path)
        return found is not None and self.checksum in (None, found)


def scored_audio(files: Iterable[str], ledger: pl.DataFrame, audio: PathLike | None) -> dict[str, ScoredAudio]:
    """The scored files that can be placed: under the folder `audio`, or else where the ledger says."""
    listed = rows_by_file(ledger)
    rows = {file: listed.get(normal(file.strip()), {}) for file in files}
    if audio is None:
        paths = {file: Path(row["path"]) for file, row in rows.items() if row.get("path")}
    else:
        found = list_audio([audio], repeats=True).audio
        paths = {name: found[file] for name, file in match_files(rows, list(found), "the scores").items() if file}
        if not paths:
            raise FastbirdError(f"{audio} holds none of the scored files.")
    return {
        file: ScoredAudio(path, rows[file].get("channel"), rows[file].get("checksum")) for file, path in paths.items()
    }


def clips(audio: ScoredAudio, times: Sequence[tuple[float, float]]) -> Iterator[tuple[int, np.ndarray]]:
    """Each clip with its place in `times`, in one pass that ends with the last of them."""
    waiting = {
        at: (round(start * CLIP_RATE), round(end * CLIP_RATE), list[np.ndarray]())
        for at, (start, end) in enumerate(times)
    }
    position = 0
    try:
        for block in AudioFile(audio.path, CLIP_RATE, audio.channel):
            for at, (first, last, pieces) in list(waiting.items()):
                if first < position + len(block):
                    pieces.append(block[max(0, first - position) : last - position].copy())
                if last <= position + len(block) and pieces:
                    yield at, np.concatenate(waiting.pop(at)[2])
            position += len(block)
            if not waiting:
                return
    except UnreadableAudioError as error:
        log.warning("No clips from %s: %s", audio.path, error)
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


def review_clips(chosen: pl.DataFrame, audio: Mapping[str, ScoredAudio]) -> Iterator[tuple[str, bytes]]:
    """Each clip's name under the folder, and its WAV file. Sites may share file names, so those get their folders."""
    files = pl.Series(list(audio), dtype=pl.String)
    is_shared = dict(zip(files, stems(files).str.to_lowercase().is_duplicated(), strict=True))
    numbered = chosen.with_columns(number=pl.int_range(1, pl.len() + 1).over("label"))
    for (file,), rows in numbered.group_by("file", maintain_order=True):
        for at, samples in clips(audio[file], rows["start", "end"].rows()):
            row = rows.row(at, named=True)
            source = PurePosixPath(file).with_suffix("")
            stem = safe_name(FOLDER_MARK.join(source.parts) if is_shared[file] else source.name)
            name = f"{row['score']:.3f}_{row['number']}_{stem}_{row['start']:.1f}s_{row['end']:.1f}s.wav"
            content = io.BytesIO()  # via memory, so that a full disk is an OSError that says so
            peak = max(1.0, float(np.abs(samples).max(initial=0)))
            soundfile.write(content, samples / peak, CLIP_RATE, "PCM_24", format="WAV")
            yield f"{safe_name(row['label'])}/{name}", content.getvalue()
