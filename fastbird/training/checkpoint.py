"""Saving and finding the state from which an unfinished run carries on."""

import io
import pickle
import time
from pathlib import Path
from typing import Any, TypedDict

import torch

from fastbird.errors import FastbirdError
from fastbird.folders import inside, write_bytes

CHECKPOINT = "checkpoint.pt"
_LONGEST_GAP_SECONDS = 300
_SHARE_OF_TIME = 0.02


class Checkpoint(TypedDict):
    steps_done: int
    update: dict[str, Any]
    journal: dict[str, Any]
    best: "Best | None"


class Best(TypedDict):
    """The epoch that validated best so far, for a recipe that keeps it."""

    figures: dict[str, Any]
    weights: dict[str, torch.Tensor]


def load_checkpoint(folder: Path) -> Checkpoint:
    try:
        return torch.load(inside(folder, CHECKPOINT), map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise FastbirdError(f"{folder / CHECKPOINT} is damaged. Delete it to start the run again.") from error


class Saver:
    """Saves after each epoch as long as that stays cheap, and every few minutes in any case."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CHECKPOINT
        self._saved_at, self._cost = time.monotonic(), 0.0

    def is_due(self, epoch_ended: bool) -> bool:
        gap = time.monotonic() - self._saved_at
        return gap > _LONGEST_GAP_SECONDS or (epoch_ended and self._cost <= _SHARE_OF_TIME * gap)

    def save(self, checkpoint: Checkpoint) -> None:
        started, content = time.monotonic(), io.BytesIO()
        torch.save(checkpoint, content)  # via memory, so that a full disk is an OSError that says so
        write_bytes(self._path, content.getvalue())
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started
