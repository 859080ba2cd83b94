"""Results go to stdout, and progress to stderr."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from fastbird.errors import some


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), sys.stderr)


@contextmanager
def logging_to_stderr(quiet: bool) -> Iterator[None]:
    log = logging.getLogger("fastbird")
    handler = _AboveTheBar()
    level = log.level
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    log.addHandler(handler)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


def print_result(result: Any, as_json: bool) -> None:
    if hasattr(result, "to_toml"):
        print(result.model_dump_json(indent=2) if as_json else result.to_toml().rstrip())
        return
    if isinstance(result, list):  # one for each fold
        result = {summary.pop("path"): summary for summary in (each.summary() for each in result)}
    if hasattr(result, "table") and not as_json:
        print(result)
        return
    figures = result if isinstance(result, Mapping) else result.summary()
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    _print_aligned(figures)


def _print_aligned(figures: Mapping[str, Any]) -> None:
    shown = {name: value for name, value in figures.items() if value not in (None, [], {})}
    width = max(map(len, shown))
    for name, value in shown.items():
        if isinstance(value, dict) and all(isinstance(entry, dict) for entry in value.values()):
            print(name)
            _print_aligned({f"  {key}": entry for key, entry in value.items()})
        else:
            print(f"{name:<{width}}  {_readable(value)}")


def _readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_readable(entry)}" for name, entry in value.items())
    return f"{len(value)}: {some(value)}" if isinstance(value, list) else str(value)
