"""Choosing how the step runs on this device: fused kernels, torch.compile and CUDA graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fastbird.devices import toolchain
from fastbird.errors import FastbirdError
from fastbird.network.classifier import Classifier
from fastbird.network.frontend import Frontend
from fastbird.training.cuda_graphs import Recorder
from fastbird.training.job import Job, name_of
from fastbird.training.teacher import Teacher
from fastbird.training.trials import Trials, Verdict
from fastbird.training.world import World

_ROWS_WORTH_COMPILING = 500_000
_GAIN_OF_COMPILING = 1.3  # assumed, since compiling in order to time it would take minutes
_TRIAL_ROWS = 64  # enough to fill a large card


class Acceleration:
    """The choice of pass, mel and graphs for one run. As a string, it says what is in use and why."""

    def __init__(self, job: Job, world: World, was_fused: bool = False) -> None:
        self._job = job
        self._was_fused = was_fused
        self._world = world
        self._on_gpu = world.device.type == "cuda"
        options = job.options
        self._triton_problem = toolchain.triton_problem(world.device) if self._on_gpu or options.fused else None
        if self._triton_problem and (options.fused or options.compile):
            raise FastbirdError(f"{self._triton_problem}; or leave out --{'fused' if options.fused else 'compile'}.")
        self._trials: Trials | None = None
        self._notes: list[str] = []
        self.network_pass = "plain"
        self.captures_objective = options.encoder is None and not options.loss

    def choose(
        self, frontend: Frontend, network: Classifier, teachers: list[Teacher], real_waveforms: Callable[[], Tensor]
    ) -> None:
        """Fit fused kernels into the three where they prove right and faster, and compile a teacher if it pays."""
        if obstacle := self._obstacle_to_fusing():
            verdict = Verdict(False, obstacle)
            teachers_verdicts = [verdict] * len(teachers)
            mel_verdict = None
        else:
            options = self._job.options
            is_captured = self.captures_objective and options.cuda_graphs
            new_recorder = self.new_recorder if is_captured else lambda: None
            self._trials = trials = Trials(self._world, self._least_ratio(), bool(options.fused), new_recorder)
            # Uncaptured, a few rows would time only the launches.
            waveforms = real_waveforms()[: _TRIAL_ROWS if is_captured else None]
            mel_verdict = trials.fuse_mel(frontend, waveforms)
            verdict = trials.fuse_network(network, frontend(waveforms))
            teachers_verdicts = [teacher.try_fusing(trials, waveforms) for teacher in teachers]
        self.network_pass = self._kind_of_pass(verdict)
        self._notes.append(f"{self.network_pass} pass ({verdict.reason})")
        if mel_verdict:
            self._notes.append(f"{'fused' if mel_verdict.fused else 'plain'} mel ({mel_verdict.reason})")
        for teacher, teachers_verdict in zip(teachers, teachers_verdicts, strict=True):
            teachers_pass = self._kind_of_pass(teachers_verdict)
            self._notes.append(f"{teachers_pass} teacher ({teachers_verdict.reason})")
            if teachers_pass == "compiled":
                teacher.compile()

    @property
    def compiles(self) -> bool:
        """Whether what is not fused is compiled."""
        job = self._job
        if job.options.compile is not None:
            return job.options.compile
        return self._on_gpu and not self._triton_problem and job.steps * job.recipe.batch_size >= _ROWS_WORTH_COMPILING

    @property
    def needs_warm_up(self) -> bool:
        return self._on_gpu or self.compiles

    def new_recorder(self) -> Recorder | None:
        return Recorder(self._world.device) if self._on_gpu and self._job.options.cuda_graphs else None

    def tuning(self) -> AbstractContextManager:
        return self._trials.tuning() if self._trials else nullcontext()

    def __str__(self) -> str:
        world = self._world
        precision = str(world.half_precision or torch.float32).removeprefix("torch.")
        notes = [*self._notes, self._note_on_graphs()] if self._on_gpu else self._notes
        waiting = ". Compiling takes minutes the first time" if self.network_pass == "compiled" else ""
        return f"On {world.device} in {precision}: {'; '.join(dict.fromkeys(notes))}{waiting}"

    def _obstacle_to_fusing(self) -> str | None:
        options = self._job.options
        if options.fused is False:
            return "--no-fused"
        if options.compile:
            return "--compile"
        if self._triton_problem:
            return "Triton cannot run"
        return None if self._on_gpu or options.fused else "the fused one needs a GPU"

    def _least_ratio(self) -> float:
        if self._job.options.fused or self._was_fused:  # a resumed run's micro-batch may fit no other pass
            return 0.0
        return _GAIN_OF_COMPILING if self.compiles else 1.0

    def _kind_of_pass(self, verdict: Verdict) -> str:
        if verdict.fused:
            return "fused"
        return "compiled" if self.compiles else "plain"

    def _note_on_graphs(self) -> str:
        options = self._job.options
        if not options.cuda_graphs:
            return "no CUDA graphs (--no-cuda-graphs)"
        own = [name_of(function) for function in (*options.waveform, *options.spectrogram)]
        own += [] if self.captures_objective else ["the network"]
        return f"CUDA graphs, but not for {', '.join(own)} (your own code)" if own else "CUDA graphs"
