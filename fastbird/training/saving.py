"""Saving checkpoints, and putting off Ctrl-C and SIGTERM until one is saved."""

import io
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fastbird.files.folders import write_bytes
from fastbird.files.runs import CHECKPOINT
from fastbird.models.checkpoint import Checkpoint

_LONGEST_GAP_SECONDS = 300
_SHARE_OF_TIME = 0.02

log = logging.getLogger(__name__)


class Saver:
    """Saves after each epoch as long as that stays cheap, and every few minutes in any case."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CHECKPOINT
        self._saved_at = time.monotonic()
        self._cost = 0.0

    def is_due(self, epoch_ended: bool) -> bool:
        gap = time.monotonic() - self._saved_at
        return gap > _LONGEST_GAP_SECONDS or (epoch_ended and self._cost <= _SHARE_OF_TIME * gap)

    def save(self, checkpoint: Checkpoint) -> None:
        started = time.monotonic()
        content = io.BytesIO()
        torch.save(checkpoint, content)  # via memory, so that a full disk is an OSError that says so
        write_bytes(self._path, content.getvalue())
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. In a lone process, a second Ctrl-C stops at once."""
    asked = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main}

    def note(number: int, frame: object) -> None:
        # torchrun passes signals on, so one that is sent to all of a job's processes arrives twice.
        if number == signal.SIGINT and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            signal.signal(number, usual[signal.SIGINT])
        if asked.is_set():
            return
        asked.set()
        log.warning("Saving a checkpoint after this step")

    for number in usual:
        signal.signal(number, note)
    try:
        yield asked
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
