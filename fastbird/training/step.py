"""One training step. Every technique arrives through a slot; none is named here."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastbird.batch import Batch, Transform
from fastbird.training.cuda_graphs import Graphs, shapes_of
from fastbird.training.losses import LossTerm
from fastbird.training.update import Update
from fastbird.training.world import World

_STEP_STREAM = 1  # keeps these draws apart from the crop plan's


class Stage(NamedTuple):
    name: str
    p: float
    transform: Transform
    capturable: bool = True  # a user's code may keep state in Python, which a graph would freeze


@dataclass
class Step:
    stages: Sequence[Stage]  # waveform transforms, the front end, spectrogram transforms
    objective: Callable[[Batch], Tensor]
    update: Update
    world: World
    seed: int
    micro_batch: int
    network_pass: str = "plain"  # or compiled, or fused
    objective_is_capturable: bool = True
    graphs: Graphs = field(default_factory=Graphs)
    timed: Callable[[str], AbstractContextManager] = torch.profiler.record_function

    def __call__(self, batch: Batch, number: int, forced_toss: float | None = None) -> Tensor:
        """Learn from a batch, and return its loss without reading it back.

        All chance follows from the seed and `number`, so a resumed run equals an unbroken one. `forced_toss`
        stands in for every toss: a stage runs if its probability is greater.
        """
        random = np.random.default_rng([self.seed, number, _STEP_STREAM])
        # Ranks toss alike, or each step would wait for whichever drew the longer input.
        tosses = random.random(len(self.stages)) if forced_toss is None else [forced_toss] * len(self.stages)
        self.world.seed(int(random.integers(2**62)) + self.world.rank)
        return self.learn(self.prepare(batch, tosses), number)

    def learn(self, batch: Batch, number: int) -> Tensor:
        def compute_gradients() -> Tensor:
            loss = self.accumulate(batch)
            self.update.gradients.average_over_ranks()
            return loss

        with self.timed("network"):
            loss = compute_gradients().clone()  # the next replay overwrites it
            if self.update.perturbs(number):
                with self.update.perturbed(self.graphs):
                    compute_gradients()
        with self.timed("update"):
            self.update.apply(number, self.graphs)
        return loss

    def prepare(self, batch: Batch, tosses: Sequence[float] | np.ndarray) -> Batch:
        for place, (stage, toss) in enumerate(zip(self.stages, tosses, strict=True)):
            if toss < stage.p:
                with self.timed(stage.name):
                    batch = self._transform(place, batch)
        return batch

    def accumulate(self, batch: Batch) -> Tensor:
        """Leave this rank's gradients of a prepared batch, and return its loss."""
        if self.objective_is_capturable:
            return self.graphs.run("the network", self._forward_and_backward, batch)
        return self._forward_and_backward(self._for_own_code(batch))

    def warm_up(self, batch: Batch) -> None:
        """Meet every shape of input, so that compiling, tuning and capturing are over. Learns nothing."""
        with self.update.undone():
            with self.graphs.capturing():
                for prepared in self._every_shape(batch):
                    self.accumulate(prepared)
                if self.update.spec.perturbation:
                    with self.update.perturbed(self.graphs):
                        pass
                self.update.apply(0, self.graphs)
            # What is not captured needs its memory beside the graphs', as validation does.
            self.accumulate(self.prepare(batch, [0.0] * len(self.stages)))
        shortest = self.prepare(batch, [np.nextafter(1, 0)] * len(self.stages))
        with torch.no_grad(), self.world.autocast():
            self.update.ema(shortest.inputs[: self.micro_batch])

    def _every_shape(self, batch: Batch) -> list[Batch]:
        """A prepared batch of each shape that tosses can lead to, the longest first."""
        batches = [batch]
        for place, stage in enumerate(self.stages):
            transformed = [self._transform(place, each) for each in batches] if stage.p > 0 else []
            skipped = batches if stage.p < 1 else []
            batches = list({shapes_of(each): each for each in transformed + skipped}.values())
        return sorted(batches, key=lambda each: -each.inputs.numel())

    @torch.no_grad()
    def _transform(self, place: int, batch: Batch) -> Batch:
        stage = self.stages[place]
        if stage.capturable:
            return self.graphs.run(stage.name, torch.no_grad()(stage.transform), batch, variant=place)
        return stage.transform(self._for_own_code(batch))

    def _for_own_code(self, batch: Batch) -> Batch:
        """It may keep a batch for a later step, by when the graphs have overwritten their buffers."""
        return batch.map(torch.clone) if len(self.graphs) else batch

    def _forward_and_backward(self, batch: Batch) -> Tensor:
        parts = batch.split(len(batch.inputs) // self.micro_batch)
        losses = []
        with self.update.gradients.collecting():
            for part in parts:
                with self.timed("forward"), self.world.autocast():
                    loss = self.objective(part) / len(parts)
                with self.timed("backward"):
                    self.update.backward(loss)
                losses.append(loss.detach())
        return torch.stack(losses).sum()


class Objective(nn.Module):
    """The network and its loss terms, as the one module that is compiled."""

    def __init__(self, network: nn.Module, terms: Sequence[tuple[float, LossTerm]]) -> None:
        """The loss is the sum of the `terms`, each times the weight that it comes with."""
        super().__init__()
        self.network = network
        self.terms = list(terms)

    def forward(self, batch: Batch) -> Tensor:
        output = self.network(batch.inputs)
        with torch.autocast(batch.inputs.device.type, enabled=False):
            return sum(weight * term(output, batch) for weight, term in self.terms)  # type: ignore[return-value]
