"""A run's checkpoint: all that training needs to carry on."""

import pickle
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from fastbird.errors import FastbirdError
from fastbird.files.folders import inside
from fastbird.files.runs import CHECKPOINT


class Best(TypedDict):
    """The epoch that validated best so far, for a recipe that keeps it."""

    figures: dict[str, Any]
    weights: dict[str, torch.Tensor]


class Checkpoint(TypedDict):
    steps_done: int
    update: dict[str, Any]
    journal: dict[str, Any]
    best: Best | None
    network_pass: NotRequired[str]


def load_checkpoint(folder: Path) -> Checkpoint:
    try:
        return torch.load(inside(folder, CHECKPOINT), map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise FastbirdError(f"{folder / CHECKPOINT} is damaged. Delete it to start the run again.") from error


def for_scoring(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A network's state without what its loss terms learnt."""
    return {name: tensor for name, tensor in state.items() if not name.startswith("auxiliary.")}
