"""`shard`: pack a folder of recordings into a shard set."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, get_args

import joblib
import polars as pl
from tqdm import tqdm

from fastbird.errors import FastbirdError, UnreadableAudioError
from fastbird.folders import PathLike, StoredFile, atomic, file_sha256
from fastbird.shards.catalog import Catalog, build_catalog
from fastbird.shards.codec import Codec
from fastbird.shards.encode import Encoded, encode_file
from fastbird.shards.folds import with_folds
from fastbird.shards.shardset import (
    ALWAYS_TRAIN,
    DEFAULT_ROOT,
    FRAMES,
    INDEX,
    ShardManifest,
    ShardSet,
)
from fastbird.shards.tars import TarWriter

log = logging.getLogger(__name__)

_BYTES_WORTH_A_WORKER = 2_000_000  # about as long to encode as a process takes to start


def shard(
    src: PathLike,
    *,
    out: PathLike | None = None,
    metadata: PathLike | None = None,
    classes: PathLike | None = None,
    codec: Codec = "flac",
    sample_rate: int = 32_000,
    strict: bool = False,
    workers: int | None = None,
) -> ShardSet:
    """Pack the recordings under `src` into `out` (default `shards/<name of src>`).

    Labels come from `metadata`, or a BirdCLEF table beside `src`, or folder names. A file that cannot be
    used is named and left out; with `strict` it is an error.
    """
    if codec not in get_args(Codec):
        raise FastbirdError(f"The codec must be flac or wav, not {codec!r}.")
    if not 8_000 <= sample_rate <= 500_000:
        raise FastbirdError(f"The sample rate must be from 8000 to 500000 Hz, not {sample_rate}.")
    if workers is not None and workers < 1:
        raise FastbirdError("--workers must be at least 1.")
    src = Path(src).resolve() if Path(src).name in ("", "..") else Path(src)
    folder = DEFAULT_ROOT / src.name if out is None else Path(out)
    catalog = build_catalog(src, Path(metadata) if metadata else None, Path(classes) if classes else None)
    for file, reason in catalog.left_out.items():
        _report(file, reason, strict)
    digest = _source_digest(catalog, codec, sample_rate)
    with ShardManifest.claim(folder) as finished:
        if finished is None:
            _write(catalog, folder, codec, sample_rate, digest, strict, workers)
        elif finished.source_digest != digest:
            raise FastbirdError(
                f"{folder} was made from other recordings, labels or options. "
                "Delete it, or choose another --out."
            )
        else:
            log.info("%s is up to date", folder)
            for file, reason in (finished.left_out | finished.partial).items():
                if file not in catalog.left_out:
                    _report(file, reason, strict)
    return ShardSet(folder)


def _report(file: str, problem: str, strict: bool) -> None:
    if strict:
        raise FastbirdError(f"{file}: {problem}. Fix or remove it, or leave out --strict.")
    log.warning("%s: %s", file, problem)


def _source_digest(catalog: Catalog, codec: Codec, sample_rate: int) -> str:
    def checksum(file: str) -> str | None:
        with suppress(OSError):  # encoding will name the file
            return file_sha256(catalog.paths[file])
        return None

    with ThreadPoolExecutor() as threads:
        checksums = list(threads.map(checksum, catalog.recordings["file"]))
    source = (codec, sample_rate, catalog.classes, catalog.recordings.rows(), checksums)
    return hashlib.sha256(ascii(source).encode()).hexdigest()


def _encode_all(
    paths: Sequence[Path], sample_rate: int, codec: Codec, workers: int | None
) -> Iterator[Encoded | UnreadableAudioError]:
    source_bytes = sum(path.stat().st_size for path in paths if path.exists())
    workers = workers or min(joblib.cpu_count(), 1 + source_bytes // _BYTES_WORTH_A_WORKER)
    # Processes, because PyAV holds the GIL between packets. joblib's need no `__main__` guard.
    with joblib.Parallel(workers, return_as="generator", batch_size=1, pre_dispatch="4*n_jobs") as pool:
        # In runs, so that a slow disk or one long file cannot make results pile up in memory.
        for start in range(0, len(paths), 128 * workers):
            run = paths[start : start + 128 * workers]
            yield from pool(joblib.delayed(encode_file)(path, sample_rate, codec) for path in run)


def _write(
    catalog: Catalog,
    folder: Path,
    codec: Codec,
    sample_rate: int,
    digest: str,
    strict: bool,
    workers: int | None,
) -> None:
    for stale in folder.glob("shard-[0-9][0-9][0-9][0-9][0-9].tar"):
        stale.unlink()
    # Shuffled by name, so that tools which stream the tars see mixed species.
    rows = sorted(
        catalog.recordings.to_dicts(), key=lambda row: hashlib.sha256(row["file"].encode()).digest()
    )
    results = _encode_all([catalog.paths[row["file"]] for row in rows], sample_rate, codec, workers)
    stored: list[dict[str, Any]] = []
    left_out, partial = dict(catalog.left_out), {}
    with closing(TarWriter(folder)) as tars, atomic(folder / FRAMES) as scratch, scratch.open("wb") as frames:
        for row, audio in zip(
            rows, tqdm(results, "shard", len(rows), unit="file", disable=None), strict=True
        ):
            if isinstance(audio, UnreadableAudioError):
                left_out[row["file"]] = str(audio)
                _report(row["file"], str(audio), strict)
                continue
            if audio.damage:
                partial[row["file"]] = audio.damage
                _report(row["file"], partial[row["file"]], strict)
            key = f"{len(stored):08d}"
            facts = {"samples": audio.samples, "gain": audio.gain, "audio_hash": audio.audio_hash}
            sidecar = json.dumps(row | facts | {"sample_rate": sample_rate}).encode()
            tar, offset = tars.add(key, {codec: audio.content, "json": sidecar})
            place = {"key": key, "shard": tar, "offset": offset, "size": len(audio.content)}
            stored.append(
                facts
                | place
                | {"file": row["file"], "first_frame": frames.tell() // 4, "sha256": audio.checksum}
            )
            frames.write(audio.frame_offsets.astype("<u4").tobytes())
    if not stored:
        raise FastbirdError("None of the recordings could be read.")

    index = with_folds(catalog.recordings.join(pl.DataFrame(stored), "file").sort("key"))
    with atomic(folder / INDEX) as scratch:
        index.rechunk().write_parquet(scratch)
    validated = set(index.filter(pl.col("fold") != ALWAYS_TRAIN)["primary"])
    with ThreadPoolExecutor() as threads:
        stored_tars = list(threads.map(StoredFile.of, tars.paths))
    ShardManifest(
        codec=codec,
        sample_rate=sample_rate,
        classes=catalog.classes,
        unvalidated=sorted(set(index["primary"]) - validated),
        left_out=left_out,
        partial=partial,
        source_digest=digest,
        tars=stored_tars,
        index=StoredFile.of(folder / INDEX),
        frames=StoredFile.of(folder / FRAMES),
    ).write(folder)
