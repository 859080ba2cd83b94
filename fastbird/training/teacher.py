"""A finished run that scores each mixed batch for a student."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastbird.batch import Batch
from fastbird.errors import FastbirdError, some
from fastbird.models.run import Run
from fastbird.network.conv_bn import fold_batch_norms
from fastbird.recipe.load import differences
from fastbird.recipe.schema import Recipe
from fastbird.training.trials import Trials, Verdict
from fastbird.training.world import World

_CPU_ROWS = 4  # with no backward pass, a few rows at a time stay in the cache
_GPU_ROWS = 128


def require_fit(teacher: Run, recipe: Recipe, classes: Sequence[str]) -> None:
    if odd := sorted(set(teacher.classes) ^ set(classes)):
        raise FastbirdError(f"The teacher {teacher.path} and the shard set differ in the classes {some(odd)}.")
    unlike = differences(teacher.recipe.frontend, recipe.frontend)
    if recipe.frontend.size and teacher.recipe.plan.seconds != recipe.plan.seconds:  # a resize is for one window
        unlike.append(f"plan.seconds {teacher.recipe.plan.seconds}, not {recipe.plan.seconds}")
    if unlike:
        raise FastbirdError(
            f"The teacher {teacher.path} has another front end: {'; '.join(unlike)}. Match it with --set."
        )


class Teacher:
    """A transform that adds the teacher's logits to a batch of spectrograms."""

    def __init__(self, run: Run, classes: Sequence[str], world: World) -> None:
        scorer = run.scorer()
        example = scorer.frontend(torch.randn(2, scorer.window_samples))
        self._unfolded = scorer.network.tuned_for(torch.device("cpu"))
        self._folded = fold_batch_norms(self._unfolded, example).to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network: Callable = self._folded
        self._order = torch.tensor([run.classes.index(name) for name in classes], device=world.device)
        self._world = world

    def try_fusing(self, trials: Trials, spectrograms: Tensor) -> Verdict:
        """Use the fused pass if it wins. It reads the batch norms, so it takes the network that still has them."""
        network = self._unfolded.to(self._world.device)
        verdict = trials.fuse_network(network, spectrograms, rival=self._folded.backbone)
        if verdict.fused:
            self._network = network
        return verdict

    def compile(self) -> None:
        self._network = torch.compile(self._network, dynamic=False)

    def __call__(self, batch: Batch) -> Batch:
        most = _GPU_ROWS if batch.inputs.is_cuda else _CPU_ROWS
        parts = batch.inputs.tensor_split(-(-len(batch.inputs) // most))
        with self._world.autocast():
            logits: Tensor = torch.cat([self._network(part).logits for part in parts])
        return batch._replace(teacher=logits[:, self._order])
