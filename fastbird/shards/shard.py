"""`shard`: pack a folder of recordings into a shard set."""

import hashlib
import logging
import shutil
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import joblib
import polars as pl
from pydantic import Field, PositiveInt
from tqdm import tqdm

from fastbird import host, limits
from fastbird.audio.reader import expected_seconds
from fastbird.errors import FastbirdError, UnreadableAudioError, report_problem, some
from fastbird.files.folders import PathLike, StoredFile, file_sha256, write_parquet
from fastbird.labels.timed import Gaps
from fastbird.options import checks_options
from fastbird.shards.catalog import Catalog, LabelOptions, build_catalog
from fastbird.shards.codec import Codec
from fastbird.shards.encode import Encoded, encode_file
from fastbird.shards.folds import with_folds
from fastbird.shards.packing import PROGRESS, Packer
from fastbird.shards.shardset import ALWAYS_TRAIN, DEFAULT_ROOT, FRAMES, INDEX, SPANS, ShardManifest, ShardSet

log = logging.getLogger(__name__)

_BYTES_WORTH_A_WORKER = 2_000_000  # about as long to encode as a process takes to start
_BYTES_A_SAMPLE = {"flac": 0.8, "wav": 2.0}  # FLAC's is typical of bird recordings
_FILES_TO_SIZE_UP = 40


@checks_options()
def shard(
    src: PathLike,
    *,
    out: PathLike | None = None,
    metadata: PathLike | None = None,
    labels: PathLike | None = None,
    label_column: str | None = None,
    gaps: Gaps | None = None,
    unlabelled: bool = False,
    classes: PathLike | None = None,
    taxonomy: PathLike | None = None,
    group_by: str | None = None,
    codec: Codec = "flac",
    sample_rate: Annotated[int, Field(ge=limits.SAMPLE_RATES[0], le=limits.SAMPLE_RATES[1])] = 32_000,
    strict: bool = False,
    workers: PositiveInt | None = None,
) -> ShardSet:
    """Pack the recordings under `src` into `out` (default `shards/<name of src>`).

    Labels come from timed `labels`, or `metadata`, or a BirdCLEF table beside `src`, or folder names. A file
    that cannot be used is named and left out; with `strict` it is an error.
    """
    src = Path(src).resolve() if Path(src).name in ("", "..") else Path(src)
    folder = DEFAULT_ROOT / src.name if out is None else Path(out)
    tables = {"metadata": metadata, "labels": labels, "classes": classes, "taxonomy": taxonomy}
    options = LabelOptions(
        label_column=label_column,
        gaps=gaps,
        unlabelled=unlabelled,
        group_by=group_by,
        **{name: Path(path) for name, path in tables.items() if path},
    )
    catalog = build_catalog(src, options)
    for file, reason in catalog.left_out.items():
        report_problem(file, reason, strict)
    digest = _source_digest(catalog, codec, sample_rate)
    with ShardManifest.claim(folder) as finished:
        if finished is None:
            with Packer(folder, digest, codec, sample_rate) as packer:
                _pack(catalog, packer, strict, workers)
            _finish(catalog, packer)
        elif finished.source_digest != digest:
            raise FastbirdError(
                f"{folder} was made from other recordings, labels or options. Delete it, or choose another --out."
            )
        else:
            log.info("%s is up to date", folder)
            for file, reason in (finished.left_out | finished.partial).items():
                if file not in catalog.left_out:
                    report_problem(file, reason, strict)
    return ShardSet(folder)


def _source_digest(catalog: Catalog, codec: Codec, sample_rate: int) -> str:
    def checksum(file: str) -> str | None:
        with suppress(OSError):  # encoding will name the file
            return file_sha256(catalog.paths[file])
        return None

    with ThreadPoolExecutor() as threads:
        checksums = list(threads.map(checksum, catalog.recordings["file"]))
    spans = None if catalog.spans is None else catalog.spans.rows()
    source = (codec, sample_rate, catalog.labelling, catalog.taxonomy, catalog.recordings.rows(), spans, checksums)
    return hashlib.sha256(ascii(source).encode()).hexdigest()


def _encode_all(
    paths: Sequence[Path], sample_rate: int, codec: Codec, workers: int | None
) -> Generator[Encoded | UnreadableAudioError, None, None]:
    source_bytes = _bytes_of(paths)
    workers = workers or min(host.cores(), 1 + source_bytes // _BYTES_WORTH_A_WORKER)
    # Processes, because PyAV holds the GIL between packets. joblib's need no `__main__` guard.
    with joblib.Parallel(workers, return_as="generator", batch_size=1, pre_dispatch="4*n_jobs") as pool:
        # In runs, so that a slow disk or one long file cannot make results pile up in memory.
        for start in range(0, len(paths), 128 * workers):
            run = paths[start : start + 128 * workers]
            # Workers outlive a call, and keep the working folder that they started in.
            yield from pool(joblib.delayed(encode_file)(path.absolute(), sample_rate, codec) for path in run)


def _bytes_of(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def _require_room(paths: Sequence[Path], packer: Packer) -> None:
    sample = paths[:_FILES_TO_SIZE_UP]  # they are shuffled
    seconds = sum(map(expected_seconds, sample)) * _bytes_of(paths) / max(_bytes_of(sample), 1)
    needed = seconds * packer.sample_rate * _BYTES_A_SAMPLE[packer.codec]
    free = shutil.disk_usage(packer.folder).free
    if needed > free:
        raise FastbirdError(
            f"The shards need about {needed / 1e9:.3g} GB, and the disk of {packer.folder} has {free / 1e9:.3g} GB "
            "free. Make room, or choose another --out."
        )


def _pack(catalog: Catalog, packer: Packer, strict: bool, workers: int | None) -> None:
    progress = packer.progress
    for file, problem in (progress.unreadable | progress.partial).items():
        report_problem(file, problem, strict)
    done = {row["file"] for row in progress.stored} | set(progress.unreadable)
    # Shuffled by name, so that tools which stream the tars see mixed species.
    rows = [row for row in catalog.recordings.to_dicts() if row["file"] not in done]
    rows.sort(key=lambda row: hashlib.sha256(row["file"].encode()).digest())
    paths = [catalog.paths[row["file"]] for row in rows]
    _require_room(paths, packer)
    with closing(_encode_all(paths, packer.sample_rate, packer.codec, workers)) as results:
        for row, audio in zip(rows, tqdm(results, "shard", len(rows), unit="file", disable=None), strict=True):
            if isinstance(audio, UnreadableAudioError):
                report_problem(row["file"], str(audio), strict)
                progress.unreadable[row["file"]] = str(audio)
                continue
            if audio.damage:
                report_problem(row["file"], audio.damage, strict)
            packer.add(row, audio)
    if not progress.stored:
        raise FastbirdError("None of the recordings could be read.")


def _finish(catalog: Catalog, packer: Packer) -> None:
    folder = packer.folder
    progress = packer.progress
    index = with_folds(catalog.recordings.join(pl.DataFrame(progress.stored), "file").sort("key"))
    write_parquet(folder / INDEX, index.rechunk())
    if catalog.spans is not None:
        write_parquet(folder / SPANS, _within_audio(catalog.spans, index, packer.sample_rate))
    held = pl.col("primary") if catalog.spans is None else pl.col("secondary").explode()
    with_audio, validated = (
        set(rows.select(held).to_series().drop_nulls())
        for rows in (index, index.filter(pl.col("fold") != ALWAYS_TRAIN))
    )
    with ThreadPoolExecutor() as threads:
        tars = list(threads.map(StoredFile.of, packer.tars))
    ShardManifest(
        codec=packer.codec,
        sample_rate=packer.sample_rate,
        classes=list(catalog.taxonomy),
        labelling=catalog.labelling,
        taxonomy=catalog.taxonomy,
        unvalidated=sorted(with_audio - validated),
        left_out=catalog.left_out | progress.unreadable,
        partial=progress.partial,
        source_digest=progress.digest,
        tars=tars,
        index=StoredFile.of(folder / INDEX),
        frames=StoredFile.of(folder / FRAMES),
        spans=None if catalog.spans is None else StoredFile.of(folder / SPANS),
    ).write(folder)
    (folder / PROGRESS).unlink()


def _within_audio(spans: pl.DataFrame, index: pl.DataFrame, sample_rate: int) -> pl.DataFrame:
    spans = spans.join(index.select("file", seconds=pl.col("samples") / sample_rate), "file", maintain_order="left")
    beyond = spans["start"] >= spans["seconds"]
    if beyond.any():
        log.warning("Ignoring %d labels past the end of: %s", beyond.sum(), some(spans["file"].filter(beyond).unique()))
    if beyond.all():
        raise FastbirdError("No label lies within a readable recording.")
    return spans.filter(~beyond).with_columns(end=pl.min_horizontal("end", "seconds")).drop("seconds").rechunk()
