"""Writing members into numbered tars whose bytes depend on their content alone."""

import io
import os
import tarfile
from pathlib import Path

TAR_BYTES = 1 << 30


class TarWriter:
    """Each sample is `<key>.<extension>` files side by side, as WebDataset expects."""

    def __init__(self, folder: Path) -> None:
        self.paths: list[Path] = []
        self._folder = folder
        self._tar: tarfile.TarFile | None = None

    def add(self, key: str, files: dict[str, bytes]) -> tuple[int, int]:
        """Returns the tar's number, and the offset in it of the first file's content."""
        if self._tar is None or self._tar.offset >= TAR_BYTES:
            self.close()
            self.paths.append(self._folder / f"shard-{len(self.paths):05d}.tar")
            self._tar = tarfile.TarFile(self.paths[-1], "w", format=tarfile.USTAR_FORMAT, copybufsize=1 << 20)
        offset = self._tar.offset + tarfile.BLOCKSIZE
        for extension, content in files.items():
            member = tarfile.TarInfo(f"{key}.{extension}")
            member.size = len(content)
            self._tar.addfile(member, io.BytesIO(content))
        return len(self.paths) - 1, offset

    def close(self) -> None:
        if self._tar is not None:
            tar, self._tar = self._tar, None
            tar.close()
            with self.paths[-1].open("r+b") as written:
                os.fsync(written.fileno())
