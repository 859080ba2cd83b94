"""Finding the audio behind a scores table, and cutting clips from it to review."""

import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import guano
import numpy as np
import polars as pl
import soundfile

from fastbird.audio.reader import AudioFile
from fastbird.errors import FastbirdError, UnreadableAudioError
from fastbird.files.finding import list_audio
from fastbird.files.folders import PathLike
from fastbird.files.ledger import quick_checksum
from fastbird.files.scored_with import ScoredWith
from fastbird.labels.matching import match_files
from fastbird.labels.recordings import FOLDER_MARK, safe_name, stems

log = logging.getLogger(__name__)

_USUAL_RATE = 48_000


class ScoredAudio(NamedTuple):
    path: Path
    channel: int | None = None
    checksum: str | None = None  # from the ledger

    def is_as_scored(self) -> bool:
        found = quick_checksum(self.path)
        return found is not None and self.checksum in (None, found)


def scored_audio(scored: pl.DataFrame, audio: PathLike | None) -> dict[str, ScoredAudio]:
    """Those of a season's files that can be placed: under the folder `audio`, or else where the ledger says."""
    rows = {row["file"]: row for row in scored.select("file", "path", "channel", "checksum").iter_rows(named=True)}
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


def clip_rate(model: ScoredWith) -> int:
    """It holds all that the model heard."""
    return model.sample_rate if model.high_hz > _USUAL_RATE / 2 else _USUAL_RATE


def clips(audio: ScoredAudio, times: Sequence[tuple[float, float]], rate: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each clip with its place in `times`, in one pass that ends with the last of them."""
    waiting = {
        at: (round(start * rate), round(end * rate), list[np.ndarray]()) for at, (start, end) in enumerate(times)
    }
    position = 0
    try:
        for block in AudioFile(audio.path, rate, audio.channel):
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


def with_clip_names(chosen: pl.DataFrame, files: pl.Series) -> pl.DataFrame:
    """Add each `clip`'s name under the folder. Sites may share file names, so those get their folders."""
    shared = set(files.filter(stems(files).str.to_lowercase().is_duplicated()))
    names = []
    for row in chosen.with_columns(number=pl.int_range(1, pl.len() + 1).over("label")).iter_rows(named=True):
        source = PurePosixPath(row["file"]).with_suffix("")
        stem = safe_name(FOLDER_MARK.join(source.parts) if row["file"] in shared else source.name)
        name = f"{row['score']:.3f}_{row['number']}_{stem}_{row['start']:.1f}s_{row['end']:.1f}s.wav"
        names.append(f"{safe_name(row['label'])}/{name}")
    return chosen.select(pl.Series("clip", names, pl.String), pl.all())


def review_clips(chosen: pl.DataFrame, audio: Mapping[str, ScoredAudio], rate: int) -> Iterator[tuple[str, bytes]]:
    """Each clip's name, and its WAV file."""
    for (file,), rows in chosen.group_by("file", maintain_order=True):
        for at, samples in clips(audio[file], rows["start", "end"].rows(), rate):
            content = io.BytesIO()  # via memory, so that a full disk is an OSError that says so
            peak = max(1.0, float(np.abs(samples).max(initial=0)))
            soundfile.write(content, samples / peak, rate, "PCM_24", format="WAV")
            yield rows["clip"][at], _with_guano(content.getvalue(), rows["site"][at], rows["datetime"][at])


def _with_guano(wav: bytes, site: str | None, datetime: str | None) -> bytes:
    metadata = guano.GuanoFile()
    metadata["GUANO|Version"] = "1.0"
    if site:
        metadata["Site Name"] = " ".join(site.split())
    if datetime:
        metadata["Timestamp"] = guano.parse_timestamp(datetime)
    text = bytes(metadata.serialize())
    chunks = wav[8:] + b"\0" * (len(wav) % 2) + b"guan" + len(text).to_bytes(4, "little") + text
    return b"RIFF" + len(chunks).to_bytes(4, "little") + chunks
