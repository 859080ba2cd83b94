"""The ledger beside a scores table: what became of every file, and which audio its scores are of."""

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import polars as pl

from fastbird.errors import some
from fastbird.files.tables import from_text, read_table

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
        "site": pl.String(),
        "datetime": pl.String(),  # of its start, with an offset
        "clock": pl.String(),  # the same as the recorder wrote it, which may have none
        "timezone": pl.String(),  # that `predict` was given
        "silent": pl.String(),  # the rows that hold one value throughout, in seconds, as in "0-5 20-35"
    }
)
NOT_FOUND = "not found"  # how the problem ends, for a file whose earlier scores are kept
_CHECKED_BYTES = 1 << 16


def ledger_of(rows: Sequence[Sequence[object]]) -> pl.DataFrame:
    """From rows that have the first columns, up to `checksum`."""
    given = pl.DataFrame(rows, dict(islice(LEDGER.items(), 7)), orient="row")
    return pl.concat([pl.DataFrame(schema=LEDGER), given], how="diagonal")


def ledger_path(scores: Path) -> Path:
    return scores.with_name(f"{scores.name}.ledger.csv")


def read_ledger(scores: object) -> pl.DataFrame:
    """Empty for scores that are no file, or have no ledger."""
    if not (isinstance(scores, str | os.PathLike) and Path(scores).name and ledger_path(Path(scores)).is_file()):
        return pl.DataFrame(schema=LEDGER)
    with suppress(pl.exceptions.PolarsError):  # as it was written, it may have millions of rows
        written = pl.read_csv(ledger_path(Path(scores)), schema_overrides=LEDGER, glob=False)
        if written.schema == LEDGER and written.height and written["file"].is_not_null().all():
            return written.with_columns(from_text(pl.col(pl.String)))
    table = read_table(ledger_path(Path(scores)), ["file", "path"], exact=True)
    columns = {name: table.text(name, required=name == "file") for name in LEDGER}
    columns["seconds"] = columns["seconds"].str.replace(",", ".")
    return pl.DataFrame(columns).cast(LEDGER, strict=False)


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
