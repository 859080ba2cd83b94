"""Writing recordings into numbered tars, whose bytes depend on their content alone."""

import io
import json
import os
import tarfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from fastbird.files.folders import write_bytes
from fastbird.shards.codec import Codec
from fastbird.shards.encode import Encoded
from fastbird.shards.shardset import FRAMES

TAR_BYTES = 1 << 30
PROGRESS = "progress.json"
# What packing adds to a recording's row of the index.
STORED_COLUMNS = (
    "samples", "gain", "audio_hash", "key", "shard", "offset", "size", "sha256", "file", "first_frame", "source_rate",
)  # fmt: skip


class Progress(BaseModel):
    """What the finished tars hold. After a kill, packing carries on from here."""

    digest: str
    tars: int = 0
    frame_bytes: int = 0
    stored: list[dict[str, Any]] = Field(default_factory=list)
    partial: dict[str, str] = Field(default_factory=dict)
    unreadable: dict[str, str] = Field(default_factory=dict)


class Packer:
    """Writes the tars. Each sample is `<key>.<extension>` files side by side, as WebDataset expects."""

    def __init__(self, folder: Path, start: Progress, codec: Codec, sample_rate: int) -> None:
        """`start` is what the tars hold that were finished before this packing began."""
        self.folder = folder
        self.codec = codec
        self.sample_rate = sample_rate
        saved = folder / PROGRESS
        self.progress = Progress.model_validate_json(saved.read_bytes()) if saved.exists() else start
        if self.progress.digest != start.digest or not all(path.exists() for path in self.tars):
            saved.unlink(missing_ok=True)
            self.progress = start
        for unfinished in set(folder.glob("shard-[0-9][0-9][0-9][0-9][0-9].tar")) - set(self.tars):
            unfinished.unlink()
        self._tar: tarfile.TarFile | None = None

    def __enter__(self) -> Self:
        self._open = ExitStack()
        self._frames = self._open.enter_context((self.folder / FRAMES).open("ab"))
        self._frames.truncate(self.progress.frame_bytes)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._open:
            if failure is None:
                self._finish_tar()

    @property
    def tars(self) -> list[Path]:
        return [self._tar_path(number) for number in range(self.progress.tars)]

    def add(self, labels: dict[str, Any], audio: Encoded) -> None:
        progress = self.progress
        if self._tar is None:
            self._file = self._open.enter_context(self._tar_path(progress.tars).open("wb"))
            self._tar = tarfile.TarFile(None, "w", self._file, tarfile.USTAR_FORMAT, copybufsize=1 << 20)
        key = f"{len(progress.stored):08d}"
        facts = {"samples": audio.samples, "gain": audio.gain, "audio_hash": audio.audio_hash}
        progress.stored.append(
            facts
            | {"key": key, "shard": progress.tars, "offset": self._tar.offset + tarfile.BLOCKSIZE}
            | {"size": len(audio.content), "sha256": audio.checksum, "file": labels["file"]}
            | {"first_frame": progress.frame_bytes // 4, "source_rate": audio.source_rate}
        )
        if audio.damage:
            progress.partial[labels["file"]] = audio.damage
        sidecar = json.dumps(labels | facts | {"sample_rate": self.sample_rate}).encode()
        for extension, content in ((self.codec, audio.content), ("json", sidecar)):
            member = tarfile.TarInfo(f"{key}.{extension}")
            member.size = len(content)
            self._tar.addfile(member, io.BytesIO(content))
        progress.frame_bytes += self._frames.write(audio.frame_offsets.astype("<u4").tobytes())
        if self._tar.offset >= TAR_BYTES:
            self._finish_tar()

    def _tar_path(self, number: int) -> Path:
        return self.folder / f"shard-{number:05d}.tar"

    def _finish_tar(self) -> None:
        if self._tar is None:
            return
        self._tar.close()
        for file in (self._file, self._frames):
            file.flush()
            os.fsync(file.fileno())
        self._file.close()
        self._tar = None
        self.progress.tars += 1
        write_bytes(self.folder / PROGRESS, self.progress.model_dump_json().encode())
