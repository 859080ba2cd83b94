"""Scoring windows with a trained network, on any device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastbird.models.frames import Readings, reach_of, row_probabilities
from fastbird.models.scorer import ROW_SECONDS, Outputs, Scorer
from fastbird.network.classifier import Classifier
from fastbird.network.frontend import Frontend
from fastbird.network.probe import EmbeddingFrontend, ProbeFeatures
from fastbird.recipe.schema import Recipe

if TYPE_CHECKING:
    from fastbird.models.embedder import Embedder

_CPU_ROWS = 8  # a few rows at a time stay in the cache
_SILENT_LOGIT = -1e4


def frontend_for(recipe: Recipe, embedder: "Embedder | None") -> Any:
    return EmbeddingFrontend(embedder, recipe) if embedder else Frontend(recipe)


def score_spectrograms(network: Classifier, spectrograms: Tensor) -> dict[str, Tensor]:
    """Probabilities, embeddings and any frame scores. Digital silence, which training never shows, scores 0."""
    # The front end scales sound to about 1, and leaves silence within rounding of 0. An embedding has any scale.
    output = network(spectrograms)
    audible = spectrograms.abs().amax(dim=(1, 2))[:, None] > (0 if isinstance(network.backbone, ProbeFeatures) else 0.1)
    found = {"probabilities": output.logits.sigmoid() * audible, "embeddings": output.embedding.float()}
    if output.frames is None or output.attention is None:
        return found
    frames = torch.where(audible[:, None], output.frames, _SILENT_LOGIT)
    return found | {"frames": frames.sigmoid(), "frame_logits": torch.stack([frames, output.attention], dim=1)}


class NetworkScorer(Scorer):
    """Scores waveforms with the front end and a network, which must be in evaluation mode."""

    def __init__(
        self,
        network: Classifier,
        recipe: Recipe,
        classes: Sequence[str],
        identity: str = "",
        learnt: frozenset[str] = frozenset(),
        embedder: "Embedder | None" = None,
    ) -> None:
        self.network = network
        self.classes = list(classes)
        self.identity = identity
        self.learnt = learnt
        self.sample_rate = recipe.frontend.sample_rate
        self.window_samples = recipe.window_samples
        self.postprocess = recipe.postprocess
        self.shifts = recipe.shifts
        self._seconds = recipe.plan.seconds
        self.reads_frames = recipe.network.head.kind == "sound-event" and self._seconds > ROW_SECONDS
        self.reach_seconds = reach_of(self._seconds, ROW_SECONDS) if self.reads_frames else 0.0
        self.device = next(network.parameters()).device
        self.is_on_gpu = self.device.type == "cuda"
        self.band = recipe.frontend.f_min, recipe.frontend.top_hz
        self.frontend = frontend_for(recipe, embedder).to(self.device)
        self.tail = "align" if embedder else "repeat"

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
        return self.shared_outputs(windows, Readings.own(len(windows), ROW_SECONDS))

    def shared_outputs(self, windows: np.ndarray, readings: Readings) -> Outputs:
        given = torch.from_numpy(windows[readings.passes] if self.reads_frames else windows).to(self.device)
        copies = [self.rows_of(given.roll(shift, 1), readings) for shift in self.shifts]
        return {name: np.mean([copy[name] for copy in copies], axis=0) for name in copies[0]}

    def rows_of(self, windows: Tensor, readings: Readings) -> Outputs:
        found = {name: values.cpu().numpy() for name, values in self.on_device(windows).items()}
        if not self.reads_frames:
            return found
        probabilities = row_probabilities(found.pop("frame_logits"), self._seconds, readings)
        return {name: readings.by_row(values) for name, values in found.items()} | {"probabilities": probabilities}
