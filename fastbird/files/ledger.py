"""The ledger beside a scores table: what became of every file, and which audio its scores are of."""

import hashlib
import logging
import os
from pathlib import Path

import polars as pl

from fastbird.errors import some
from fastbird.files.tables import normal, read_table

log = logging.getLogger(__name__)

LEDGER = pl.Schema(
    {
        "file": pl.String(),
        "status": pl.String(),  # analysed, partial, skipped; or ignored, for a file that is no audio
        "seconds": pl.Float64(),  # that were scored
        "problem": pl.String(),
        "path": pl.String(),
        "channel": pl.Int64(),  # null for the channels' mean
        "checksum": pl.String(),
    }
)
_CHECKED_BYTES = 1 << 16


def ledger_path(scores: Path) -> Path:
    return scores.with_name(f"{scores.name}.ledger.csv")


def read_ledger(scores: object) -> pl.DataFrame:
    """Empty for scores that are no file, or have no ledger."""
    if not (isinstance(scores, str | os.PathLike) and Path(scores).name and ledger_path(Path(scores)).is_file()):
        return pl.DataFrame(schema=LEDGER)
    table = read_table(ledger_path(Path(scores)), ["file", "path"], exact=True)
    columns = {name: table.text(name, required=name == "file") for name in LEDGER}
    columns["seconds"] = columns["seconds"].str.replace(",", ".")
    return pl.DataFrame(columns).cast(LEDGER, strict=False)


def rows_by_file(ledger: pl.DataFrame) -> dict[str, dict]:
    """Under names as a scores table gives them once it is read."""
    return {normal(row["file"]): row for row in ledger.iter_rows(named=True)}


def quick_checksum(path: Path) -> str | None:
    """Of a file's size, start, middle and end: enough to tell another recording, at no cost for a long one."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            places = 0, size // 2, max(0, size - _CHECKED_BYTES)
            pieces = [os.pread(file.fileno(), _CHECKED_BYTES, place) for place in places]
    except OSError:
        return None
    return "c" + hashlib.sha256(b"".join([str(size).encode(), *pieces])).hexdigest()[:15]  # a letter keeps it text


def shortfalls(ledger: pl.DataFrame) -> dict[str, list[str]]:
    """The partial files, and the skipped ones."""
    return {status: ledger.filter(status=status)["file"].to_list() for status in ("partial", "skipped")}


def warn_of_shortfalls(ledger: pl.DataFrame) -> None:
    for status, files in shortfalls(ledger).items():
        if files:
            log.warning("%d files are %s in the ledger, so they show no absence: %s", len(files), status, some(files))
