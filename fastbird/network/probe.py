"""The parts of a probe, whose front end is a frozen embedder."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbird.audio.windows import covering
from fastbird.network.backbones import Backbone
from fastbird.recipe.schema import Recipe

_EMBEDDING_LENGTH = 10
_SCORE_SCALE = 30
_TEMPERATURE = 3  # so that faint calls and near relatives register
_FEWEST_DETECTORS = 256
_DETECTORS_A_CLASS = 3
_ROWS_TO_CHOOSE_BY = 8192


class EmbeddingFrontend(nn.Module):
    """Waveforms to the embeddings of the windows that cover them. Digital silence gives zeros."""

    def __init__(self, embed: Callable[[np.ndarray, int], np.ndarray], recipe: Recipe) -> None:
        super().__init__()
        self._embed = embed
        self._sample_rate = recipe.frontend.sample_rate
        self._window_samples = recipe.window_samples

    def forward(self, waveforms: Tensor) -> Tensor:  # [B, samples] to [B, width, windows]
        windows = np.concatenate([covering(row, self._window_samples) for row in waveforms.cpu().numpy()])
        embeddings = self._embed(windows, self._sample_rate)
        embeddings[~windows.any(axis=1)] = 0
        by_row = torch.from_numpy(embeddings).unflatten(0, (len(waveforms), -1))
        return by_row.mT.to(waveforms.device)


class ProbeSize(NamedTuple):
    width: int  # of the embedding
    detectors: int  # classes of the embedder's own, whose scores are features too

    @classmethod
    def of(cls, width: int, its_classes: int, classes: int) -> "ProbeSize":
        return cls(width, min(its_classes, max(_FEWEST_DETECTORS, _DETECTORS_A_CLASS * classes)))


class ProbeFeatures(Backbone):
    """The embedding, centred and of one length; and the scores of those of the embedder's classes that respond.

    A few recordings cannot tell a species from its recordists' backgrounds as well as the embedder's own classifier
    does. Its classes are chosen by the audio alone, so related sounds serve too, and no name has to match.
    """

    centre: Tensor
    detectors: Tensor
    detector_bias: Tensor
    usual_scores: Tensor

    def __init__(self, size: ProbeSize) -> None:
        super().__init__()
        self.width = self.grid_width = size.width + size.detectors
        self.register_buffer("centre", torch.zeros(size.width))
        self.register_buffer("detectors", torch.zeros(size.detectors, size.width))
        self.register_buffer("detector_bias", torch.zeros(size.detectors))
        self.register_buffer("usual_scores", torch.zeros(size.detectors))

    def adapt_to(self, embeddings: Tensor, classifier: Sequence[np.ndarray] | None) -> None:
        """`embeddings` are [rows, width]. The embedder's `classifier` is its weights and its bias."""
        self.centre.copy_(embeddings.mean(dim=0))
        if classifier:
            weights, bias = (torch.from_numpy(part).to(embeddings.device) for part in classifier)
            scores = _soft_scores(embeddings[:: 1 + len(embeddings) // _ROWS_TO_CHOOSE_BY], weights, bias)
            chosen = scores.var(dim=0, correction=0).topk(len(self.detectors)).indices
            self.detectors.copy_(weights[chosen])
            self.detector_bias.copy_(bias[chosen])
            self.usual_scores.copy_(scores[:, chosen].mean(dim=0))

    def forward(self, images: Tensor) -> Tensor:  # [B, 1, embedding, windows] to [B, width, 1, windows]
        with torch.autocast(images.device.type, enabled=False):
            embeddings = images.transpose(2, 3)
            features = [_EMBEDDING_LENGTH * functional.normalize(embeddings - self.centre, dim=3)]
            if len(self.detectors):
                scores = _soft_scores(embeddings, self.detectors, self.detector_bias)
                features.append(_SCORE_SCALE * (scores - self.usual_scores))
            return torch.cat(features, dim=3).permute(0, 3, 1, 2)


def _soft_scores(embeddings: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return (functional.linear(embeddings, weights, bias) / _TEMPERATURE).sigmoid()
