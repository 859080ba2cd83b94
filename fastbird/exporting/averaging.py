"""Several runs, or epochs of one, as one network with their mean weights."""

from collections.abc import Sequence

import torch

from fastbird import metrics
from fastbird.errors import FastbirdError
from fastbird.exporting.samples import sample_of
from fastbird.models.run import Run, checksum_of_weights
from fastbird.network.classifier import Classifier
from fastbird.recipe.load import differences
from fastbird.shards.shardset import ShardSet

_CROPS = 256
_ROC_AUC_LOSS = 0.01  # that the average may lie below its weakest run
_SHAPING_KEYS = ("frontend.", "plan.seconds", "network.arch", "network.head.", "network.squeezeformer")


class Average(Run):
    def __init__(self, runs: Sequence[Run]) -> None:
        first = runs[0]
        vars(self).update(vars(first))
        for run in runs[1:]:
            unlike = [text for text in differences(first.recipe, run.recipe) if text.startswith(_SHAPING_KEYS)]
            if unlike or run.classes != first.classes:
                raise FastbirdError(
                    f"{first.path} and {run.path} cannot be averaged: {'; '.join(unlike) or 'their classes differ'}. "
                    "Leave out --average, for an ensemble."
                )
        if first.manifest.embedder:
            raise FastbirdError("Probes are not averaged. Train one with --fold none, or leave out --average.")
        self._runs = runs
        self.learnt = frozenset().union(*(run.learnt for run in runs))
        self.weights_sha256 = checksum_of_weights(runs)
        self.manifest = first.manifest.model_copy(update={"lowest_rate": max(run.lowest_rate for run in runs)})

    def network(self) -> Classifier:
        network = self._runs[0].network()
        for count, run in enumerate(self._runs[1:], start=2):
            for mean, tensor in zip(network.state_dict().values(), run.network().state_dict().values(), strict=True):
                if torch.is_floating_point(mean):
                    mean.lerp_(tensor, 1 / count)
        return network

    def require_as_good(self, data: ShardSet) -> dict[str, float]:
        """Weights that drifted apart average to a network that is worse than any of them."""
        sample = sample_of(data, self.scorer(), _CROPS)
        *own, averaged = (
            metrics.summary(sample.truth, run.scorer().score(sample.windows), sample.known)["roc_auc"]
            for run in (*self._runs, self)
        )
        if averaged is None:
            raise FastbirdError("--average is checked on recordings with and without the classes. Give other --data.")
        weakest = min(figure or 0.0 for figure in own)
        if averaged < weakest - _ROC_AUC_LOSS:
            raise FastbirdError(
                f"The average has a ROC-AUC of {averaged:.3f}, and its weakest run {weakest:.3f}. Average epochs of "
                "one run, or runs with one --init; or leave out --average, for an ensemble."
            )
        return {"roc_auc_averaged": averaged, "roc_auc_weakest_run": weakest}
