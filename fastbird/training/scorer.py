"""Scoring windows with a trained network, on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastbird.network.classifier import Classifier
from fastbird.network.frontend import Frontend
from fastbird.recipe.schema import Recipe


class NetworkScorer:
    """The predictor's `Scorer`, for a network in evaluation mode."""

    def __init__(self, network: Classifier, recipe: Recipe, classes: Sequence[str]) -> None:
        self.network, self.classes = network, list(classes)
        self.sample_rate, self.window_samples = recipe.frontend.sample_rate, recipe.window_samples
        self.device = next(network.parameters()).device
        self.frontend = Frontend(recipe.frontend).to(self.device)

    @torch.no_grad()
    def probabilities(self, windows: Tensor) -> Tensor:  # [B, samples] to [B, C] float32
        with torch.autocast(self.device.type, enabled=False):
            spectrograms = self.frontend(windows)
        return self.network(spectrograms).logits.sigmoid()

    def score(self, windows: np.ndarray) -> np.ndarray:
        return self.probabilities(torch.from_numpy(windows).to(self.device)).cpu().numpy()
