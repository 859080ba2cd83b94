"""Finished runs that score each mixed batch for a student, each through its own front end."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchaudio.transforms import Resample

from fastbird.batch import Batch, Transform
from fastbird.errors import FastbirdError, some
from fastbird.models.run import Run
from fastbird.network.conv_bn import fold_batch_norms
from fastbird.recipe.schema import Recipe
from fastbird.training.trials import Trials, Verdict
from fastbird.training.world import World

_CPU_ROWS = 4  # with no backward pass, a few rows at a time stay in the cache
_GPU_ROWS = 128


def require_fit(teacher: Run, classes: Sequence[str]) -> None:
    if odd := sorted(set(teacher.classes) ^ set(classes)):
        raise FastbirdError(f"The teacher {teacher.path} and the shard set differ in the classes {some(odd)}.")


class Teacher:
    """One run's network, in its fastest form."""

    def __init__(self, run: Run, student: Recipe, classes: Sequence[str], world: World) -> None:
        scorer = run.scorer()
        example = scorer.frontend(torch.randn(2, scorer.window_samples))
        # torchaudio's default filter lets aliases through.
        rates = student.frontend.sample_rate, scorer.sample_rate
        resample = Resample(*rates, "sinc_interp_kaiser", lowpass_filter_width=64, rolloff=0.95)
        self.frontend = nn.Sequential(resample, scorer.frontend).to(world.device)
        self.view = run.weights_sha256 if run.recipe.is_probe else _view_of(run.recipe)
        self._unfolded = scorer.network.tuned_for(torch.device("cpu"))
        self._folded = fold_batch_norms(self._unfolded, example).to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network: Callable = self._folded
        self._order = torch.tensor([run.classes.index(name) for name in classes], device=world.device)
        self._world = world

    def try_fusing(self, trials: Trials, waveforms: Tensor) -> Verdict:
        """Use the fused pass if it wins. It reads the batch norms, so it takes the network that still has them."""
        network = self._unfolded.to(self._world.device)
        verdict = trials.fuse_network(network, self.frontend(waveforms), rival=self._folded.backbone)
        if verdict.fused:
            self._network = network
        return verdict

    def compile(self) -> None:
        self._network = torch.compile(self._network, dynamic=False)

    def logits(self, spectrograms: Tensor) -> Tensor:  # [B, C], in the student's order
        most = _GPU_ROWS if spectrograms.is_cuda else _CPU_ROWS
        parts = spectrograms.tensor_split(-(-len(spectrograms) // most))
        with self._world.autocast():
            return torch.cat([self._network(part).logits for part in parts])[:, self._order]


class Teachers:
    """A transform that adds the logits of the teachers' mean probability to a batch of spectrograms."""

    def __init__(self, runs: Sequence[Run], student: Recipe, classes: Sequence[str], world: World) -> None:
        self.members = [Teacher(run, student, classes, world) for run in runs]
        self._students_view = _view_of(student)
        self.other_frontends = {each.view: each.frontend for each in self.members if each.view != self._students_view}

    def __call__(self, batch: Batch) -> Batch:
        views = dict(zip(self.other_frontends, batch.views or (), strict=True)) | {self._students_view: batch.inputs}
        logits = torch.stack([each.logits(views[each.view]) for each in self.members])  # [teachers, B, C]
        present, absent = (functional.logsigmoid(side).logsumexp(dim=0) for side in (logits, -logits))
        return batch._replace(teacher=present - absent, views=None)


def on_every_view(transform: Transform) -> Transform:
    """The transform, with the same chance on the teachers' spectrograms as on the student's, so all hear one mix."""

    def transformed(batch: Batch) -> Batch:
        views = []
        for view in batch.views or ():
            with torch.random.fork_rng([view.device] if view.is_cuda else []):
                views.append(transform(batch._replace(inputs=view, views=None)).inputs)
        return transform(batch._replace(views=None))._replace(views=tuple(views))

    return transformed


def _view_of(recipe: Recipe) -> Hashable:
    """Equal for two recipes that make the same spectrogram of a waveform. A resize is for one window."""
    return recipe.is_probe, recipe.frontend, recipe.frontend.size and recipe.plan.seconds
