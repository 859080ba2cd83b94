"""This process's device, and its place among the ranks that `torchrun` started."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from fastbird.devices.crowding import yielding_when_crowded
from fastbird.devices.toolchain import choose_device
from fastbird.errors import FastbirdError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Only the leader reads and writes the run folder."""
        return self.rank == 0

    @property
    def half_precision(self) -> torch.dtype | None:
        if self.device.type != "cuda":
            return None
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.half_precision, enabled=self.half_precision is not None)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def total(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def from_leader(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, 0)

    def gathered(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values


@contextmanager
def joined_world(device_name: str) -> Iterator[World]:
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    starts_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if starts_group:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        place = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        with yielding_when_crowded() if device.type == "cpu" else nullcontext():
            yield World(device, *place)
    except torch.OutOfMemoryError as error:
        raise FastbirdError("The GPU ran out of memory. Run again with a smaller --micro-batch.") from error
    finally:
        if starts_group:
            distributed.destroy_process_group()
