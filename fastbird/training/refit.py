"""A probe's update rule. Embedding a crop costs far more than fitting on it, so every row is kept and fitted again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbird.batch import Batch
from fastbird.network.classifier import Classifier
from fastbird.network.heads import ProbeHead
from fastbird.network.probe import ProbeFeatures
from fastbird.recipe.learning import LbfgsSpec
from fastbird.training.losses import LossTerm
from fastbird.training.step import Step
from fastbird.training.world import World


class Refit:
    def __init__(
        self,
        network: Classifier,
        terms: Sequence[tuple[float, LossTerm]],
        spec: LbfgsSpec,
        embedders_classifier: Sequence[np.ndarray] | None,
        steps: int,
    ) -> None:
        self.network = self.ema = network.eval()  # a fit needs no average
        self.steps = steps
        self._terms = terms
        self._spec = spec
        self._embedders_classifier = embedders_classifier
        self._batches: list[Batch] = []

    def keep(self, batch: Batch, world: World) -> None:
        self._batches += world.gathered(batch.map(Tensor.cpu))

    def fit(self, device: torch.device) -> None:
        """Minimise the loss over all rows so far."""
        rows = self._rows().map(lambda values: values.to(device))
        backbone = self.network.backbone
        head = self.network.head
        assert isinstance(backbone, ProbeFeatures) and isinstance(head, ProbeHead)
        backbone.adapt_to(rows.inputs.mT.flatten(0, 1), self._embedders_classifier)
        features = backbone(self.network.as_images(rows.inputs))
        grid = backbone.grid(features).contiguous()
        pooled = backbone.pool(features)
        head.reset()
        optimizer = torch.optim.LBFGS(
            self.network.parameters(),
            max_iter=self._spec.iterations,
            tolerance_grad=0,
            history_size=10,
            line_search_fn="strong_wolfe",
        )
        classes = len(head.linear.weight)

        def loss() -> Tensor:
            optimizer.zero_grad()
            output = head(grid, pooled)
            # Each class has a smaller share of the rows the more there are, and its penalty shrinks with that.
            penalty = self._spec.l2 / 2 * head.linear.weight.square().sum() / classes**2
            total = classes * sum((weight * term(output, rows) for weight, term in self._terms), penalty)
            total.backward()
            return total

        optimizer.step(loss)

    def is_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self.network.parameters())

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.network.unpadded(self.network.state_dict()), "rows": self._rows()._asdict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.network.load_state_dict(saved["average"])
        self._batches = [Batch(**saved["rows"])]

    def _rows(self) -> Batch:
        fields: list[Any] = [
            None if parts[0] is None else torch.cat(parts) for parts in zip(*self._batches, strict=True)
        ]
        self._batches = [Batch(*fields)]
        return self._batches[0]


@dataclass
class RefitStep(Step):
    update: Refit  # type: ignore[assignment]
    is_due: Callable[[int], bool] = field(kw_only=True)  # whether to fit after so many steps

    def learn(self, batch: Batch, number: int) -> Tensor:
        """The loss is that of the last fit, on rows that it has not seen."""
        with self.timed("network"), torch.no_grad():
            loss = self.objective(batch)
        with self.timed("update"):
            self.update.keep(batch, self.world)
            if self.is_due(number + 1):
                self.update.fit(self.world.device)
        return loss
