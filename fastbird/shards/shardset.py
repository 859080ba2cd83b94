"""A finished shard set, opened for reading."""

import hashlib
import io
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import Field

from fastbird.audio.band import Band
from fastbird.errors import FastbirdError, some
from fastbird.files.folders import MANIFEST, Manifest, PathLike, StoredFile, inside
from fastbird.labels import knowledge
from fastbird.labels.taxonomy import Taxon
from fastbird.shards.codec import FRAME_SAMPLES, Codec

ALWAYS_TRAIN = -1
INDEX = "index.parquet"
FRAMES = "frames.u32"
SPANS = "spans.parquet"
VERDICTS = "verdicts.parquet"
DEFAULT_ROOT = Path("shards")

# Labels hold for whole recordings, or are timed and leave gaps of one meaning, or do not exist.
Labelling = Literal["recordings", "gaps absent", "gaps unchecked", "none"]

# Columns of the index, each with what it is for a set that lacks it.
SINCE_FORMAT_2 = {
    "unknown": pl.lit([], pl.List(pl.String)),
    "site": pl.lit(None, pl.String),
    "catalogue": pl.lit(None, pl.String),
    "source_rate": pl.lit(None, pl.Int64),
}


class ShardManifest(Manifest):
    command = "fastbird shard"

    kind: Literal["shard set"] = "shard set"
    format_version: int = 2
    codec: Codec
    sample_rate: int
    classes: list[str]
    labelling: Labelling
    taxonomy: dict[str, Taxon]  # by class
    unvalidated: list[str]  # classes with recordings but none that validates
    left_out: dict[str, str]  # why, by source file
    partial: dict[str, str]  # why only part was read, by source file
    source_digest: str  # of the source's bytes, labels and options
    tars: list[StoredFile]
    index: StoredFile
    frames: StoredFile
    spans: StoredFile | None
    # Since format 2.
    verdicts: StoredFile | None = None
    scored: tuple[str, ...] = ()  # the classes that the competition scores, if it lists them
    max_seconds: float | None = None
    sources: dict[str, str] = Field(default_factory=dict)  # the start of each source file's SHA-256
    earlier: tuple[str, ...] = ()  # its fingerprints before each time that it grew


def earlier_manifest(version: int) -> str:
    return f"v{version}-{MANIFEST}"


class ShardSet:
    """A finished shard set. `index` has one row for each recording, in the order of the tars."""

    def __init__(self, path: PathLike, version: int | None = None) -> None:
        """A `version` counts from 1, and is the set as it was before it grew."""
        self.path = Path(path)
        self.version = version
        self.manifest = ShardManifest.read(self.path, earlier_manifest(version) if version else MANIFEST)
        self.classes = self.manifest.classes
        stored = pl.read_parquet(self.manifest.index.read(self.path))
        added = {name: default for name, default in SINCE_FORMAT_2.items() if name not in stored.columns}
        self.index = stored.with_columns(**added).select(pl.exclude(SINCE_FORMAT_2), *SINCE_FORMAT_2)
        self.tars = [self._whole(tar, number) for number, tar in enumerate(self.manifest.tars)]
        self._frames_path = self._whole(self.manifest.frames)
        if not self.index["shard"].is_between(0, len(self.tars) - 1).all():
            raise FastbirdError(f"{self.path / INDEX} does not fit the tars. Shard the recordings again.")

    @classmethod
    def find(cls, data: "PathLike | ShardSet | None") -> "ShardSet":
        """The given set, or else `shards/train_audio`, or else the only set in `shards/`."""
        if data is not None:
            return data if isinstance(data, ShardSet) else cls(data)
        sets = sorted(path for path in DEFAULT_ROOT.glob("*") if path.is_dir())
        if DEFAULT_ROOT / "train_audio" in sets:
            return cls(DEFAULT_ROOT / "train_audio")
        if len(sets) == 1:
            return cls(sets[0])
        if sets:
            raise FastbirdError(f"There are several shard sets ({some(sets)}). Choose one with --data.")
        raise FastbirdError("There is no shard set in shards/. Run `fastbird shard --src DIR`, or give --data.")

    def as_of(self, fingerprints: Collection[str | None]) -> "ShardSet":
        """The earlier version that has one of these fingerprints, or else this one."""
        earlier = [number for number, each in enumerate(self.manifest.earlier, start=1) if each in fingerprints]
        return ShardSet(self.path, earlier[-1]) if earlier else self

    def __fspath__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return self.index.height

    def __repr__(self) -> str:
        return f"ShardSet({str(self.path)!r})"

    @cached_property
    def frame_offsets(self) -> np.ndarray:
        """Every FLAC frame's offset in its member, then the member's end. Mapped, not loaded."""
        offsets = np.memmap(self._frames_path, "<u4", "r").view(np.ndarray)
        if (self.index["first_frame"] + (self.index["samples"] - 1) // FRAME_SAMPLES + 1 >= len(offsets)).any():
            raise FastbirdError(f"{self._frames_path} does not fit the index. Shard the recordings again.")
        return offsets

    @cached_property
    def spans(self) -> pl.DataFrame | None:
        """Timed labels: file, start and end in seconds, and the label, which is null where no bird was heard."""
        return pl.read_parquet(self.manifest.spans.read(self.path)) if self.manifest.spans else None

    @cached_property
    def verdicts(self) -> pl.DataFrame:
        """All that timed labels say, with the columns of `knowledge.SPANS`: also what is absent or unknown."""
        if self.manifest.verdicts:
            return pl.read_parquet(self.manifest.verdicts.read(self.path))
        if self.spans is None:
            return pl.DataFrame(schema=knowledge.SPANS)
        return self.spans.with_columns(**knowledge.plain_verdicts(), low_hz=None, high_hz=None).cast(knowledge.SPANS)

    @property
    def band_of_boxes(self) -> Band | None:
        return Band.around(self.verdicts.filter(verdict=knowledge.PRESENT), self.manifest.sample_rate / 2)

    def member(self, recording: int) -> Iterator[bytes]:
        """A recording's stored bytes, in pieces. Damage is raised after the last."""
        row = self.index.row(recording, named=True)
        checksum = hashlib.sha256()
        with self.tars[row["shard"]].open("rb") as tar:
            tar.seek(row["offset"])
            for done in range(0, row["size"], 1 << 20):
                checksum.update(piece := tar.read(min(1 << 20, row["size"] - done)))
                yield piece
        if checksum.hexdigest() != row["sha256"]:
            raise self.damaged(recording)

    def audio(self, recording: int) -> Iterator[np.ndarray]:
        """A whole recording at its source's level, in float32 blocks."""
        import soundfile

        with soundfile.SoundFile(io.BytesIO(b"".join(self.member(recording)))) as file:
            for block in file.blocks(1 << 18, dtype="float32"):
                yield block / np.float32(self.index["gain"][recording])

    @cached_property
    def fingerprint(self) -> str:
        """Names the audio, labels and folds, whatever the codec and wherever the set lies."""
        rows = self.index["audio_hash", "gain", "primary", "secondary", "absent", "fold"].rows()
        spans = None if self.spans is None else self.spans.rows()
        facts = self.classes, self.manifest.labelling, rows, spans, *beyond_format_1(self.index, self.verdicts)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def damaged(self, recording: int) -> FastbirdError:
        row = self.index.row(recording, named=True)
        return FastbirdError(
            f"{self.tars[row['shard']]} is damaged in the recording {row['file']}. Copy or shard the set again."
        )

    def summary(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "recordings": len(self),
            "hours": self.index["samples"].sum() / self.manifest.sample_rate / 3600,
            "classes": len(self.classes),
            "megabytes": sum(tar.size for tar in self.manifest.tars) / 1e6,
            "duplicates": len(self) - self.index["audio_hash"].n_unique(),
            "unvalidated": self.manifest.unvalidated,
            "partial": list(self.manifest.partial),
            "left_out": list(self.manifest.left_out),
            "band_of_boxes": (band := self.band_of_boxes) and str(band),
            "by_class": self._amounts_by_class(),
        }

    def _amounts_by_class(self) -> dict[str, dict[str, float]]:
        """Recordings and minutes: of the labels, where they are timed."""
        if self.spans is None:
            labels = pl.concat_list("primary", "secondary")
            rows = self.index.select("file", label=labels, seconds=pl.col("samples") / self.manifest.sample_rate)
            rows = rows.explode("label")
        else:
            rows = self.spans.with_columns(seconds=pl.col("end") - pl.col("start"))
        amounts = rows.group_by("label").agg(recordings=pl.col("file").n_unique(), minutes=pl.col("seconds").sum() / 60)
        found = {row.pop("label"): row for row in amounts.to_dicts()}
        return {name: found.get(name, {"recordings": 0, "minutes": 0.0}) for name in self.classes}

    def _whole(self, stored: StoredFile, shard: int | None = None) -> Path:
        path = inside(self.path, stored.name)
        if (size := path.stat().st_size) != stored.size:
            lost = self.index.filter(pl.col("shard").eq_missing(shard), pl.col("offset") + pl.col("size") > size)
            loss = f", and has lost {some(lost['file'], 3)}" if lost.height else ""
            raise FastbirdError(f"{path} has {size} bytes, not {stored.size}{loss}. Copy or shard the set again.")
        return path


def beyond_format_1(recordings: pl.DataFrame, verdicts: pl.DataFrame) -> list[list]:
    """The labels that format 1 could not hold. A checksum takes them only if there are any, and so stays as it was."""
    plain = knowledge.plain_verdicts()
    unusual = verdicts.filter((pl.col("verdict") != plain["verdict"]) | ~pl.col("complete")).drop("low_hz", "high_hz")
    has_more = (pl.col("unknown").list.len() > 0) | pl.any_horizontal(pl.col("site", "catalogue").is_not_null())
    further = recordings.filter(has_more).select("file", "unknown", "site", "catalogue")
    return [rows.rows() for rows in (unusual, further) if rows.height]
