"""Timing contenders side by side: each in a fresh process, taking turns, with results saved as they come."""

import argparse
import json
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from fastbird import host

Contender = Callable[[], list[float]]  # picklable; sets itself up, warms up, and returns some rates


def in_fresh_process(function: Callable[[], Any]) -> Any:
    """No contender inherits another's allocator settings, threads or caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function).result()


def rates(work: Callable[[], float], repeats: int) -> list[float]:
    """`work` returns how many units it did."""
    found = []
    for _ in range(repeats):
        started = time.perf_counter()
        found.append(work() / (time.perf_counter() - started))
    return found


def drain(batches: Iterator[Any], seconds: float, finish: Callable[[], None]) -> int:
    rows, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        rows += len(next(batches))
    finish()
    return rows


class Results:
    """A JSON file of sections, each holding its contenders' figures. A section is replaced whole."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.sections: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def record(self, section: str, figures: dict[str, Any]) -> None:
        self.sections[section] = figures
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(self.sections, indent=1) + "\n")

    def compare(self, section: str, unit: str, contenders: dict[str, Contender], rounds: int) -> None:
        found: dict[str, list[float]] = {}
        for _ in range(rounds):
            for name, contender in contenders.items():
                found.setdefault(name, []).extend(in_fresh_process(contender))
                self.record(section, {"unit": unit, "contenders": {key: spread(all) for key, all in found.items()}})
        for name, figures in self.sections[section]["contenders"].items():
            print(
                f"{section}: {name}: {figures['median']:,} {unit} ({figures['min']:,} to {figures['max']:,})",
                flush=True,
            )


def command_line(usage: str, parts: Sequence[str], out: str) -> argparse.ArgumentParser:
    """A parser for a benchmark that has `parts` to choose from, a data folder and a file of results."""

    def part(name: str) -> str:
        if name not in parts:
            raise argparse.ArgumentTypeError(f"no part is named {name}")
        return name

    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", type=part, default=parts, metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path(out))
    return parser


def spread(values: list[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: float(f"{value:.4g}") for name, value in figures.items()} | {"timings": len(values)}


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    installed = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    names = ("torch", "timm", "triton", "openvino", "nncf", "nvidia-dali-cuda130", "webdataset", "opensoundscape")
    names += ("ai-edge-litert",)
    return {
        "cpu": fields.get("model name", platform.processor()),
        "vector_extensions": sorted(
            set(fields.get("flags", "").split()) & {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8"}
        ),
        "cores": host.cores(),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in names if name in installed},
    }
