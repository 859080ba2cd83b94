"""`shard`: pack a folder of recordings into a shard set."""

import hashlib
import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import joblib
import numpy as np
import polars as pl
from pydantic import Field, PositiveInt
from tqdm import tqdm

from fastbird import host, limits
from fastbird.audio.band import Band
from fastbird.audio.reader import expected_seconds
from fastbird.errors import FastbirdError, UnreadableAudioError, report_problem, some
from fastbird.files.folders import PathLike, StoredFile, file_sha256, write_parquet, writing_again
from fastbird.labels import knowledge
from fastbird.labels.knowledge import Gaps, boxes_outside, within_recordings
from fastbird.options import checks_options
from fastbird.shards.catalog import Catalog, LabelOptions, build_catalog
from fastbird.shards.codec import Codec
from fastbird.shards.encode import Encoded, encode_file
from fastbird.shards.folds import sound_folds, with_folds
from fastbird.shards.growing import require_only_additions, set_aside
from fastbird.shards.packing import PROGRESS, Packer, Progress
from fastbird.shards.shardset import (
    ALWAYS_TRAIN,
    DEFAULT_ROOT,
    FRAMES,
    INDEX,
    SINCE_FORMAT_2,
    SPANS,
    VERDICTS,
    ShardManifest,
    ShardSet,
    beyond_format_1,
)

log = logging.getLogger(__name__)

_BYTES_WORTH_A_WORKER = 2_000_000  # about as long to encode as a process takes to start
_BYTES_A_SAMPLE = {"flac": 0.8, "wav": 2.0}  # FLAC's is typical of bird recordings
_BIRD_RATE = 32_000
_HIGHEST_BIRD_RATE = 96_000
_CHECKSUM_DIGITS = 16
_FILES_TO_SIZE_UP = 200
_USUAL_CUTS = (600, 300, 180, 120, 90, 60, 45, 30, 20, 15, 10, 5)  # seconds
_SHARE_OF_DISK = 0.9  # that advice may fill, since sizes are estimates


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
    sample_rate: Annotated[int, Field(ge=limits.SAMPLE_RATES[0], le=limits.SAMPLE_RATES[1])] | None = None,
    band: str | tuple[float, float] | None = None,
    max_seconds: Annotated[float, Field(ge=1)] | None = None,
    strict: bool = False,
    workers: PositiveInt | None = None,
) -> ShardSet:
    """Pack the recordings under `src` into `out` (default `shards/<name of src>`).

    Labels come from timed `labels`, or `metadata`, or a BirdCLEF table beside `src`, or folder names. A file
    that cannot be used is named and left out; with `strict` it is an error. `max_seconds` keeps the start of each.
    The `sample_rate` is 32 kHz, or the lowest usual one that holds `band`. The same call adds recordings that are new.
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
    rate = _rate_for(sample_rate, band)
    catalog = build_catalog(src, options)
    _refuse_if_strict(catalog.left_out, strict)
    _require_audible(catalog, rate)
    checksums = _checksums(catalog)
    digest = _source_digest(catalog, checksums, codec, rate, max_seconds)
    sources = {file: (checksum or "")[:_CHECKSUM_DIGITS] for file, checksum in checksums.items()}

    def pack(start: Progress, earlier: ShardSet | None = None) -> None:
        with Packer(folder, start, codec, rate) as packer:
            _pack(catalog, packer, max_seconds, strict, workers)
        _finish(catalog, packer, earlier, max_seconds, sources)

    with ShardManifest.claim(folder) as finished:
        if finished is None:
            pack(Progress(digest=digest))
        elif finished.source_digest == digest:
            log.info("%s is up to date", folder)
            _refuse_if_strict(finished.left_out | finished.partial, strict)
        else:
            require_only_additions(ShardSet(folder), catalog, sources, codec, rate, max_seconds)
            with writing_again(folder):
                start = set_aside(ShardSet(folder), digest)
                log.info("Adding to the %d recordings of %s", len(start.stored), folder)
                pack(start, ShardSet(folder))
    data = ShardSet(folder)
    ultrasonic = data.index.filter(pl.col("source_rate") > _HIGHEST_BIRD_RATE)["file"]
    if len(ultrasonic) and not (sample_rate or band):
        log.warning("%d files are ultrasonic, and keep nothing above 16 kHz. For bats, give --band", len(ultrasonic))
    _sum_up("Leaving out", data.manifest.left_out | catalog.left_out)
    _sum_up("Only partly read:", data.manifest.partial)
    return data


def _rate_for(sample_rate: int | None, band: str | tuple[float, float] | None) -> int:
    if not band:
        return sample_rate or _BIRD_RATE
    wanted = Band.parse(band)
    if sample_rate and sample_rate < 2 * wanted.high_hz:
        raise FastbirdError(
            f"A sample rate of {sample_rate} Hz cannot hold the band {wanted}. Leave out --sample-rate."
        )
    return sample_rate or wanted.sample_rate


def _refuse_if_strict(problems: Mapping[str, str], strict: bool) -> None:
    for file, problem in problems.items() if strict else ():
        report_problem(file, problem, strict)


def _sum_up(what: str, problems: Mapping[str, str]) -> None:
    """In one line, by reason. The manifest has every file's."""
    by_reason = defaultdict(list)
    for file, problem in problems.items():
        by_reason[problem].append(file)
    if problems:
        reasons = some([f"{some(files, 3)} ({problem})" for problem, files in by_reason.items()], 6)
        log.warning("%s %d files: %s", what, len(problems), reasons)


def _require_audible(catalog: Catalog, sample_rate: int) -> None:
    if catalog.spans is not None and (lost := boxes_outside(catalog.spans, 0, sample_rate / 2)).height:
        top_hz = lost["high_hz"].to_numpy().max()
        raise FastbirdError(
            f"{lost.height} boxes of {some(lost['label'].unique().sort())}, as in {lost['file'][0]}, reach "
            f"{top_hz:.0f} Hz, and a set at {sample_rate} Hz holds nothing above {sample_rate // 2} Hz. "
            f"Add --band {Band.around(catalog.spans, limits.SAMPLE_RATES[1] / 2)} here and to train, or "
            f"--sample-rate {math.ceil(2 * top_hz / 1000) * 1000}."
        )


def _checksums(catalog: Catalog) -> dict[str, str | None]:
    def checksum(file: str) -> str | None:
        with suppress(OSError):  # encoding will name the file
            return file_sha256(catalog.paths[file])
        return None

    with ThreadPoolExecutor() as threads:
        return dict(zip(catalog.recordings["file"], threads.map(checksum, catalog.recordings["file"]), strict=True))


def _source_digest(
    catalog: Catalog, by_file: Mapping[str, str | None], codec: Codec, sample_rate: int, max_seconds: float | None
) -> str:
    checksums = list(by_file.values())
    verdicts = pl.DataFrame(schema=knowledge.SPANS) if catalog.spans is None else _in_order(catalog.spans)
    spans = None if catalog.spans is None else _plain_spans(verdicts).rows()
    recordings = catalog.recordings.select(pl.exclude(SINCE_FORMAT_2)).rows()
    further = beyond_format_1(catalog.recordings, verdicts) + ([[max_seconds]] if max_seconds else [])
    source = codec, sample_rate, catalog.labelling, catalog.taxonomy, recordings, spans, checksums, *further
    return hashlib.sha256(ascii(source).encode()).hexdigest()


def _encode_all(
    paths: Sequence[Path], sample_rate: int, codec: Codec, max_seconds: float | None, workers: int | None
) -> Generator[Encoded | UnreadableAudioError, None, None]:
    source_bytes = _bytes_of(paths)
    workers = workers or min(host.cores(), 1 + source_bytes // _BYTES_WORTH_A_WORKER)
    encode = joblib.delayed(encode_file)
    # Processes, because PyAV holds the GIL between packets. joblib's need no `__main__` guard.
    with joblib.Parallel(workers, return_as="generator", batch_size=1, pre_dispatch="4*n_jobs") as pool:
        # In runs, so that a slow disk or one long file cannot make results pile up in memory.
        for start in range(0, len(paths), 128 * workers):
            run = paths[start : start + 128 * workers]
            # Workers outlive a call, and keep the working folder that they started in.
            yield from pool(encode(path.absolute(), sample_rate, codec, max_seconds) for path in run)


def _bytes_of(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def _require_room(paths: Sequence[Path], packer: Packer, max_seconds: float | None) -> None:
    sample = paths[:_FILES_TO_SIZE_UP]  # they are shuffled
    lengths = np.array([expected_seconds(path) for path in sample])
    bytes_a_second = packer.sample_rate * _BYTES_A_SAMPLE[packer.codec]

    def needed(longest: float | None) -> float:
        if longest:
            return np.minimum(lengths, longest).sum() * len(paths) / max(len(sample), 1) * bytes_a_second
        return lengths.sum() * _bytes_of(paths) / max(_bytes_of(sample), 1) * bytes_a_second

    free = shutil.disk_usage(packer.folder).free
    if needed(max_seconds) > free:
        fitting = next((seconds for seconds in _USUAL_CUTS if needed(seconds) < _SHARE_OF_DISK * free), None)
        raise FastbirdError(
            f"The shards need about {needed(max_seconds) / 1e9:.3g} GB, and the disk of {packer.folder} has "
            f"{free / 1e9:.3g} GB free. Make room, or choose another --out."
            + (f" --max-seconds {fitting} would fit." if fitting else "")
        )


def _pack(catalog: Catalog, packer: Packer, max_seconds: float | None, strict: bool, workers: int | None) -> None:
    progress = packer.progress
    _refuse_if_strict(progress.unreadable | progress.partial, strict)
    done = {row["file"] for row in progress.stored} | set(progress.unreadable)
    # Shuffled by name, so that tools which stream the tars see mixed species.
    rows = [row for row in catalog.recordings.to_dicts() if row["file"] not in done]
    rows.sort(key=lambda row: hashlib.sha256(row["file"].encode()).digest())
    paths = [catalog.paths[row["file"]] for row in rows]
    _require_room(paths, packer, max_seconds)
    with closing(_encode_all(paths, packer.sample_rate, packer.codec, max_seconds, workers)) as results:
        for row, audio in zip(rows, tqdm(results, "shard", len(rows), unit="file", disable=None), strict=True):
            if isinstance(audio, UnreadableAudioError):
                _refuse_if_strict({row["file"]: str(audio)}, strict)
                progress.unreadable[row["file"]] = str(audio)
                continue
            if audio.damage:
                _refuse_if_strict({row["file"]: audio.damage}, strict)
            packer.add(row, audio)
    if not progress.stored:
        reasons = some(map(": ".join, progress.unreadable.items()), 2)
        raise FastbirdError(f"None of the recordings could be read. {reasons}.")


def _finish(
    catalog: Catalog, packer: Packer, earlier: ShardSet | None, max_seconds: float | None, sources: dict[str, str]
) -> None:
    folder = packer.folder
    progress = packer.progress
    stored = pl.DataFrame([{"source_rate": None} | row for row in progress.stored], infer_schema_length=None)
    old_folds = sound_folds(earlier.index) if earlier else np.zeros(0, np.int8)
    index = with_folds(catalog.recordings.join(stored.cast({"source_rate": pl.Int64}), "file").sort("key"), old_folds)
    if moved := (index["fold"][: len(old_folds)].to_numpy() != old_folds).sum():
        log.warning("%d earlier recordings now always train, since new ones tie them to another fold or class", moved)
    write_parquet(folder / INDEX, index.rechunk())
    if catalog.spans is not None:
        seconds = dict(zip(index["file"], index["samples"] / packer.sample_rate, strict=True))
        verdicts = _in_order(within_recordings(catalog.spans, seconds))
        if verdicts.is_empty():
            raise FastbirdError("No label lies within a readable recording.")
        write_parquet(folder / VERDICTS, verdicts)
        write_parquet(folder / SPANS, _plain_spans(verdicts))
    held = pl.col("primary") if catalog.spans is None else pl.col("secondary").explode()
    with_audio, validated = (
        set(rows.select(held).to_series().drop_nulls())
        for rows in (index, index.filter(pl.col("fold") != ALWAYS_TRAIN))
    )
    with ThreadPoolExecutor() as threads:
        tars = earlier.manifest.tars if earlier else []
        tars = [*tars, *threads.map(StoredFile.of, packer.tars[len(tars) :])]
    ShardManifest(
        codec=packer.codec,
        sample_rate=packer.sample_rate,
        classes=list(catalog.taxonomy),
        labelling=catalog.labelling,
        taxonomy=catalog.taxonomy,
        unvalidated=sorted(with_audio - validated),
        scored=catalog.scored,
        left_out=catalog.left_out | progress.unreadable,
        partial=progress.partial,
        source_digest=progress.digest,
        max_seconds=max_seconds,
        sources=sources,
        earlier=(*earlier.manifest.earlier, earlier.fingerprint) if earlier else (),
        tars=tars,
        index=StoredFile.of(folder / INDEX),
        frames=StoredFile.of(folder / FRAMES),
        spans=None if catalog.spans is None else StoredFile.of(folder / SPANS),
        verdicts=None if catalog.spans is None else StoredFile.of(folder / VERDICTS),
    ).write(folder)
    (folder / PROGRESS).unlink(missing_ok=True)


def _in_order(spans: pl.DataFrame) -> pl.DataFrame:
    return spans.select(knowledge.SPANS.names()).unique().sort(pl.all()).rechunk()


def _plain_spans(verdicts: pl.DataFrame) -> pl.DataFrame:
    """The calls, and the stretches with no bird."""
    is_plain = pl.col("verdict") == knowledge.plain_verdicts()["verdict"]
    return verdicts.filter(is_plain).select("file", "start", "end", "label").unique(maintain_order=True).rechunk()
