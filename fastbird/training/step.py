"""One training step. Every technique arrives through a slot; none is named here."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastbird.batch import Batch, Transform
from fastbird.training.update import Update, restored
from fastbird.training.world import World

_STEP_STREAM = 1  # keeps these draws apart from the crop plan's


class Stage(NamedTuple):
    name: str
    p: float
    transform: Transform


@dataclass
class Step:
    stages: Sequence[Stage]  # waveform transforms, the front end, spectrogram transforms
    objective: Callable[[Batch], Tensor]
    update: Update
    world: World
    seed: int
    micro_batch: int
    delay_sync: Callable[[], AbstractContextManager] = nullcontext  # DDP's `no_sync`
    timed: Callable[[str], AbstractContextManager] = torch.profiler.record_function

    def __call__(self, batch: Batch, number: int, luck: float | None = None) -> Tensor:
        """Learn from a batch, and return its loss without reading it back.

        All chance follows from the seed and `number`, so a resumed run equals an unbroken one. `luck` stands
        in for every toss: a stage runs if its probability is greater.
        """
        random = np.random.default_rng([self.seed, number, _STEP_STREAM])
        # Ranks toss alike, or each step would wait for whichever drew the longer input.
        tosses = random.random(len(self.stages)) if luck is None else [luck] * len(self.stages)
        self.world.seed(int(random.integers(2**62)) + self.world.rank)
        loss = self.update.gradients(partial(self.accumulate, self.prepare(batch, tosses)), number)
        with self.timed("update"):
            self.update.apply(number)
        return loss

    @torch.no_grad()
    def prepare(self, batch: Batch, tosses: Sequence[float] | np.ndarray) -> Batch:
        for stage, toss in zip(self.stages, tosses, strict=True):
            if toss < stage.p:
                with self.timed(stage.name):
                    batch = stage.transform(batch)
        return batch

    def accumulate(self, batch: Batch) -> Tensor:
        parts = batch.split(len(batch.inputs) // self.micro_batch)
        losses = []
        for part in parts:
            with nullcontext() if part is parts[-1] else self.delay_sync():
                with self.timed("forward"), self.world.autocast():
                    loss = self.objective(part) / len(parts)
                with self.timed("backward"):
                    self.update.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def warm_up(self, batch: Batch) -> None:
        """Meet the longest and the shortest input, so that compiling and tuning are over. Learns nothing."""
        network: nn.Module = self.update.network
        try:
            with restored(list(network.buffers())):
                for luck in (0.0, np.nextafter(1, 0)):
                    self.accumulate(self.prepare(batch, [luck] * len(self.stages)))
        finally:
            network.zero_grad()
