"""Scoring windows with a trained network, on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastbird.models.scorer import Outputs, Scorer
from fastbird.network.classifier import Classifier
from fastbird.network.frontend import Frontend
from fastbird.recipe.schema import Recipe

_CPU_ROWS = 8  # a few rows at a time stay in the cache


def score_spectrograms(network: Classifier, spectrograms: Tensor) -> dict[str, Tensor]:
    """Probabilities, embeddings and any frame scores. Digital silence, which training never shows, scores 0."""
    # The front end scales sound to about 1, and leaves silence within rounding of 0.
    output = network(spectrograms)
    audible = spectrograms.abs().amax(dim=(1, 2))[:, None] > 0.1
    found = {"probabilities": output.logits.sigmoid() * audible, "embeddings": output.embedding.float()}
    return found if output.frames is None else found | {"frames": output.frames.sigmoid() * audible[:, None]}


class NetworkScorer(Scorer):
    """Scores waveforms with the front end and a network, which must be in evaluation mode."""

    def __init__(
        self,
        network: Classifier,
        recipe: Recipe,
        classes: Sequence[str],
        identity: str = "",
        learnt: frozenset[str] = frozenset(),
    ) -> None:
        self.network = network
        self.classes = list(classes)
        self.identity = identity
        self.learnt = learnt
        self.sample_rate = recipe.frontend.sample_rate
        self.window_samples = recipe.window_samples
        self.postprocess = recipe.postprocess
        self.shifts = recipe.shifts
        self.device = next(network.parameters()).device
        self.frontend = Frontend(recipe).to(self.device)

    @torch.no_grad()
    def on_device(self, windows: Tensor) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            spectrograms = self.frontend(windows)
        parts = [
            score_spectrograms(self.network, part)
            for part in spectrograms.split(len(windows) if windows.is_cuda else _CPU_ROWS)
        ]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def outputs(self, windows: np.ndarray) -> Outputs:
        given = torch.from_numpy(windows).to(self.device)
        copies = [self.on_device(given.roll(shift, 1)) for shift in self.shifts]
        return {name: torch.stack([copy[name] for copy in copies]).mean(0).cpu().numpy() for name in copies[0]}
