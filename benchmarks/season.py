"""Time and memory of `detect` and `summarize` on a made-up season of 30 species, in ten-minute files.

python -m benchmarks.season [--hours N] [--out FILE]
"""

import argparse
import tempfile
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.growth import measured
from benchmarks.harness import Results, in_fresh_process
from fastbird.files.ledger import ledger_of, ledger_path
from fastbird.files.scores import write_parts
from fastbird.files.tables import write_table

_CLASSES = [f"bird{number}" for number in range(30)]
_SITES = 50
_WINDOWS_A_FILE = 120
_DETECTED = 0.01  # of all scores


def write_season(path: Path, hours: int) -> None:
    random = np.random.default_rng(0)
    starts = [datetime(2024, 3, 1) + timedelta(minutes=10 * number) for number in range(6 * hours // _SITES)]
    seconds = np.tile(5.0 * np.arange(_WINDOWS_A_FILE), len(starts))
    shares = random.random((len(seconds), len(_CLASSES)), np.float32)
    scores = pl.from_numpy(shares ** (np.log(0.5) / np.log(1 - _DETECTED)), _CLASSES).cast(pl.Float32)
    names = {f"site{site}": [f"site{site}/{start:%Y%m%d_%H%M%S}.wav" for start in starts] for site in range(_SITES)}

    def rows(files: list[str]) -> pl.DataFrame:
        each = pl.Series("file", files).gather(np.arange(len(seconds)) // _WINDOWS_A_FILE)
        return pl.DataFrame({"file": each, "start": seconds, "end": seconds + 5}).hstack(scores)

    write_parts(map(rows, names.values()), path, path.suffix)
    every = [file for files in names.values() for file in files]
    ledger = ledger_of(
        [(file, "analysed", 600.0, None, f"/data/{file}", None, f"c{at}") for at, file in enumerate(every)]
    )
    clocks = pl.Series([start.isoformat() for start in starts] * _SITES)
    write_table(ledger.with_columns(clock=clocks, site=pl.col("file").str.extract("(.*)/")), ledger_path(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hours", type=int, default=100_000, help="the default needs 20 GB of disk")
    parser.add_argument("--out", type=Path, default=Path("cpu.json"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        in_fresh_process(partial(write_season, Path(work, "scores.parquet"), arguments.hours))
        found = {
            command: measured(f"{command} scores.parquet --timezone UTC+1", Path(work))
            for command in ("detect", "summarize")
        }
    print(found)
    Results(arguments.out).record("season", {"hours": arguments.hours} | found)


if __name__ == "__main__":
    main()
