"""Trying fused kernels beside plain PyTorch before a run relies on them. They are used if they agree and are faster."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastbird.errors import FastbirdError, first_line
from fastbird.network.classifier import Classifier
from fastbird.network.frontend import Frontend
from fastbird.training.cuda_graphs import Graphs, Recorder
from fastbird.training.update import restored
from fastbird.training.world import World

log = logging.getLogger(__name__)

_TIMED_RUNS = 5
_MEL_TOLERANCE = 1e-4


class Verdict(NamedTuple):
    fused: bool
    reason: str


@dataclass(frozen=True)
class Trials:
    """Compares and times the fused mel and the fused pass. It imports Triton, so make one only where that works."""

    world: World
    least_ratio: float  # how many times as fast a fused way must be; with 0 it is not timed
    required: bool  # stop where a fused way cannot be used
    new_recorder: Callable[[], Recorder | None]  # so that each way is timed as it would run

    def tuning(self) -> AbstractContextManager:
        from fastbird.network.fused.tuning import tuning

        device = self.world.device
        return tuning(torch.cuda.get_device_name(device)) if device.type == "cuda" else nullcontext()

    def fuse_mel(self, frontend: Frontend, waveforms: Tensor) -> Verdict:
        from fastbird.network.fused.mel import FusedMel

        plain = frontend.mel
        fused = FusedMel(frontend.mel)

        def disagreement() -> str | None:
            expected = plain(waveforms)
            # Far below each clip's peak, the front end cuts off.
            allowed = _MEL_TOLERANCE * (expected + 1e-10 * expected.amax(dim=(1, 2), keepdim=True))
            return None if ((fused(waveforms) - expected).abs() <= allowed).all() else "its output"

        verdict = self._judge("mel", disagreement, partial(plain, waveforms), partial(fused, waveforms))
        if verdict.fused:
            frontend.mel = fused
        return verdict

    def fuse_network(self, network: Classifier, spectrograms: Tensor, rival: nn.Module | None = None) -> Verdict:
        """Give the network the fused pass if that wins, in its present mode. `rival` is a faster plain backbone."""
        from fastbird.network.fused.networks import fused_pass
        from fastbird.training import agreement

        backbone = network.backbone
        images = network.as_images(spectrograms)
        if not (fused := fused_pass(backbone)):
            return Verdict(False, "there is no fused one for this network")

        def disagreement() -> str | None:
            self._compile(backbone, partial(self._pass, fused, backbone, images))
            return agreement.disagreement(backbone, fused, images, self.world)

        with restored(list(network.buffers())), self.tuning():
            ways = [partial(self._pass, forward, backbone, images) for forward in (rival or backbone, fused)]
            verdict = self._judge("pass", disagreement, *ways)
        if verdict.fused:
            network.fused_backbone = fused
        return verdict

    def _compile(self, backbone: nn.Module, fused_pass: Callable[[], None]) -> None:
        """Compile all kernels at once. One by one, they would take most of a cold start."""
        from fastbird.network.fused.launching import compiling_only

        if self.world.device.type == "cuda":
            with restored(list(backbone.buffers())), compiling_only():
                fused_pass()

    def _pass(self, forward: Callable[[Tensor], Tensor], backbone: nn.Module, images: Tensor) -> None:
        with self.world.autocast(), torch.set_grad_enabled(backbone.training):
            features = forward(images)
        if features.requires_grad:
            weights = [weight for weight in backbone.parameters() if weight.requires_grad]
            torch.autograd.grad(features, weights, torch.randn_like(features) / 256, allow_unused=True)

    def _judge(self, what: str, disagreement: Callable[[], str | None], plain: Callable, fused: Callable) -> Verdict:
        try:
            verdict = self._verdict(disagreement, plain, fused)
        except FastbirdError:
            raise
        except Exception as error:  # whatever Triton's compiler or this card makes of it, the plain way remains
            log.debug("The fused %s failed", what, exc_info=True)
            verdict = Verdict(False, f"the fused one fails here: {first_line(error)}")
        # Ranks go one way, since they share a micro-batch size.
        verdict = min(self.world.gathered(verdict))
        if self.required and not verdict.fused:
            raise FastbirdError(f"The plain {what} must be used, because {verdict.reason}. Leave out --fused.")
        return verdict

    def _verdict(self, disagreement: Callable[[], str | None], plain: Callable, fused: Callable) -> Verdict:
        if where := disagreement():
            return Verdict(False, f"the fused one disagrees with it in {where}")
        if not self.least_ratio:
            return Verdict(True, "it agrees with the plain one")
        ratio = self.seconds(plain) / self.seconds(fused)
        if ratio > self.least_ratio:
            return Verdict(True, f"it agrees with the plain one and is {ratio:.1f}x as fast")
        return Verdict(False, f"the fused one is only {ratio:.1f}x as fast")

    def seconds(self, work: Callable[[], object]) -> float:
        def discarding() -> None:
            work()

        graphs = Graphs(self.new_recorder())
        with graphs.capturing():
            graphs.run("trial", discarding)
        timings = []
        for _ in range(_TIMED_RUNS):
            self.world.synchronize()
            started = time.perf_counter()
            graphs.run("trial", discarding)
            self.world.synchronize()
            timings.append(time.perf_counter() - started)
        return min(timings)
