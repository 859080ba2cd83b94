"""Adding recordings to a finished set. Its tars stay as they are, and so does each earlier version of its tables."""

import shutil
from collections.abc import Mapping

import polars as pl

from fastbird.errors import FastbirdError, some
from fastbird.files.folders import StoredFile, atomic
from fastbird.labels import knowledge
from fastbird.labels.knowledge import within_recordings
from fastbird.shards.catalog import Catalog
from fastbird.shards.codec import Codec
from fastbird.shards.encode import audio_hash
from fastbird.shards.packing import STORED_COLUMNS, Progress
from fastbird.shards.shardset import ShardSet, earlier_manifest


def require_only_additions(
    data: ShardSet, catalog: Catalog, checksums: Mapping[str, str], codec: Codec, rate: int, max_seconds: float | None
) -> None:
    manifest = data.manifest
    old = data.index["file"]
    listed = set(catalog.recordings["file"])
    if (codec, rate, catalog.labelling) != (manifest.codec, manifest.sample_rate, manifest.labelling):
        difference = "its codec, sample rate or kind of labels differs"
    elif manifest.sources and max_seconds != manifest.max_seconds:
        difference = "its --max-seconds differs"
    elif gone := [name for name in (*old, *data.classes) if name not in listed and name not in catalog.taxonomy]:
        difference = f"it has {some(gone, 3)}"
    elif relabelled := _relabelled(data, catalog):
        difference = f"the labels of {some(relabelled, 3)} differ"
    elif changed := _changed(data, catalog, checksums, max_seconds):
        difference = f"the audio of {some(changed, 3)} differs"
    elif listed <= set(old):
        difference = "its classes or their names differ"
    else:
        return
    raise FastbirdError(
        f"{data.path} was made from other recordings, labels or options: {difference}. A set can only gain recordings. "
        "Delete it, or choose another --out."
    )


def _relabelled(data: ShardSet, catalog: Catalog) -> list[str]:
    """What the old recordings say of a new class does not count."""
    of_old_classes = pl.col("secondary").list.eval(pl.element().filter(pl.element().is_in(data.classes)))
    labels = "file", "primary", of_old_classes, "absent", "source"
    now = {row[0]: row for row in catalog.recordings.select(labels).rows()}
    files = {row[0] for row in data.index.select(labels).rows() if row != now[row[0]]}
    if catalog.spans is not None:
        seconds = dict(zip(data.index["file"], data.index["samples"] / data.manifest.sample_rate, strict=True))
        spans = within_recordings(catalog.spans.filter(pl.col("file").is_in(list(seconds))), seconds)
        said = [name for name in knowledge.SPANS if not name.endswith("_hz")]
        files |= {row[0] for row in set(spans.select(said).rows()) ^ set(data.verdicts.select(said).rows())}
    return sorted(files)


def _changed(data: ShardSet, catalog: Catalog, checksums: Mapping[str, str], max_seconds: float | None) -> list[str]:
    """A set that has no checksums of its sources is compared by their samples."""
    rate = data.manifest.sample_rate
    return [
        file
        for file, samples in data.index["file", "audio_hash"].iter_rows()
        if checksums[file] != data.manifest.sources.get(file)
        and audio_hash(catalog.paths[file], rate, max_seconds) != samples
    ]


def set_aside(data: ShardSet, digest: str) -> Progress:
    """Point the manifest at copies of its tables, so that the set stays whole while theirs are rewritten.

    Returns what the tars hold already.
    """
    version = len(data.manifest.earlier) + 1
    prefix = f"v{version}-"
    copies = {}
    for field in ("index", "frames", "spans", "verdicts"):
        stored: StoredFile | None = getattr(data.manifest, field)
        if stored and not stored.name.startswith(prefix):
            with atomic(data.path / (prefix + stored.name)) as scratch:
                shutil.copyfile(data.path / stored.name, scratch)
            copies[field] = stored.model_copy(update={"name": prefix + stored.name})
    manifest = data.manifest.model_copy(update=copies)
    manifest.write(data.path, earlier_manifest(version))
    manifest.write(data.path)
    return Progress(
        digest=digest,
        tars=len(data.tars),
        frame_bytes=manifest.frames.size,
        stored=data.index.select(STORED_COLUMNS).to_dicts(),
        partial=manifest.partial,
    )
