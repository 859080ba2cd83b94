"""`fastbird train` by the clock, as on a new machine: no kernel is cached, and it validates and saves checkpoints."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fastbird

_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")

# The command line itself, but for a line on stdout once the first step has finished on the device.
_COMMAND = """
import sys
from fastbird.cli import main
from fastbird.training.step import Step

def first_step(step, *arguments, usual=Step.__call__):
    Step.__call__ = usual
    loss = usual(step, *arguments)
    print(loss.item(), flush=True)
    return loss

Step.__call__ = first_step
sys.exit(main())
"""


def cold_command(shards: Path, arch: str, batch_size: int, device: str, epochs: int) -> dict[str, float]:
    """It starts from random weights, so that no download is timed."""
    with tempfile.TemporaryDirectory() as work:
        options = {"data": shards, "arch": arch, "batch-size": batch_size, "device": device, "epochs": epochs}
        flags = [f"--{name}={value}" for name, value in (options | {"out": f"{work}/run"}).items()]
        empty_caches = {name: f"{work}/{name}" for name in _CACHES}
        started = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-c", _COMMAND, "train", "--no-pretrained", *flags],
            env=os.environ | empty_caches,
            stdout=subprocess.PIPE,
        ) as command:
            command.stdout.readline()
            first_step = time.perf_counter() - started
            command.communicate()
        seconds = time.perf_counter() - started
        if command.returncode:
            raise SystemExit("fastbird train failed")
        rows = fastbird.Run(f"{work}/run").manifest.steps * batch_size
    figures = {"seconds to the first step": first_step, "seconds": seconds, "rows/s": rows / seconds}
    return {"epochs": epochs} | {name: round(value, 1) for name, value in figures.items()}
