"""The same audio in each form that a contender reads."""

import io
import shutil
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import polars as pl
import soundfile

from fastbird import ShardSet
from fastbird.files.folders import StoredFile
from fastbird.shards.codec import FRAME_SAMPLES
from fastbird.shards.shardset import FRAMES, INDEX

RATE = 32_000
WINDOW = 5 * RATE
BIRDCLEF_2023_RECORDINGS = 16_941


@dataclass(frozen=True)
class Corpus:
    """Lists are repeated up to one length, so that no loader is timed on its epochs' ends."""

    flac: Path
    wav: Path | None
    tars: list[str]
    oggs: list[Path]
    arrays: list[Path]
    labels: list[int]
    classes: int


def write_ogg(path: Path, samples: np.ndarray) -> None:
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for block in np.array_split(samples, 1 + len(samples) // RATE):  # one long write overflows libvorbis's stack
            file.write(block)


def stored_samples(data: ShardSet, row: dict) -> np.ndarray:
    with data.tars[row["shard"]].open("rb") as tar:
        tar.seek(row["offset"])
        return soundfile.read(io.BytesIO(tar.read(row["size"])), dtype="int16")[0]


def build_corpus(
    data: ShardSet, work: Path, recordings: int, copies: int = 1, oggs: Path | None = None, wav: ShardSet | None = None
) -> Corpus:
    """From a FLAC shard set. Without `oggs`, the folder that it was made from, Ogg files are encoded too."""
    paths = []
    for row in data.index.iter_rows(named=True):
        samples, array = stored_samples(data, row), work / f"{row['key']}.npy"
        np.save(array, samples)
        ogg = oggs / row["file"] if oggs else array.with_suffix(".ogg")
        if not oggs:
            write_ogg(ogg, samples)
        paths.append((ogg, array, data.classes.index(row["primary"])))
    ogg_paths, arrays, labels = map(list, zip(*islice(cycle(paths), recordings), strict=True))
    flac = multiplied(data, work / "flac", recordings, copies)
    return Corpus(
        flac=flac,
        wav=multiplied(wav, work / "wav", recordings, copies) if wav else None,
        tars=[str(tar) for tar in ShardSet(flac).tars],
        oggs=ogg_paths,
        arrays=arrays,
        labels=labels,
        classes=len(data.classes),
    )


def multiplied(data: ShardSet, out: Path, recordings: int, copies: int) -> Path:
    """A set of `recordings` rows that refer, again and again, to real `copies` of the audio.

    The index and the frame table have their true size.
    """
    out.mkdir()
    tars = []
    for stored in data.manifest.tars * copies:
        tars.append(stored.model_copy(update={"name": f"shard-{len(tars):05d}.tar"}))
        shutil.copyfile(data.path / stored.name, out / tars[-1].name)
    in_use = (data.index["first_frame"] + data.index["samples"] // FRAME_SAMPLES + 2).max()
    frames, passes = (data.path / FRAMES).read_bytes()[: 4 * in_use], -(-recordings // len(data))
    with (out / FRAMES).open("wb") as file:
        file.writelines([frames] * passes)
    number = pl.int_range(pl.len()) // len(data)
    pl.concat([data.index] * passes).head(recordings).with_columns(
        pl.col("shard") + number % copies * len(data.tars),
        pl.col("first_frame") + number * (len(frames) // 4),
        pl.format("{}-{}", "audio_hash", number).alias("audio_hash"),
    ).write_parquet(out / INDEX)
    tables = {"index": INDEX, "frames": FRAMES}
    files = {"tars": tars} | {field: StoredFile.of(out / name) for field, name in tables.items()}
    data.manifest.model_copy(update=files).write(out)
    return out


def write_soundscapes(corpus: Corpus, out: Path, files: int, seconds: float) -> Path:
    """Recordings laid end to end, and cut into Ogg files of one length."""
    out.mkdir()
    sources, held = cycle(corpus.arrays), np.empty(0, np.int16)
    for number in range(files):
        while len(held) < seconds * RATE:
            held = np.concatenate([held, np.load(next(sources))])
        samples, held = np.split(held, [round(seconds * RATE)])
        write_ogg(out / f"{number:04d}.ogg", samples)
    return out
