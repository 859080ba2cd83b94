"""Choosing a device, and finding out whether the installed torch and Triton can run on it."""

import importlib.util
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import torch

from fastbird import host
from fastbird.errors import FastbirdError, first_line


def choose_device(name: str) -> torch.device:
    # torch counts the machine's cores, and threads beyond a container's quota only stall each other.
    torch.set_num_threads(min(torch.get_num_threads(), host.cores()))
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or (number and not number.isdigit()):
        raise FastbirdError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise FastbirdError(
            f"There is no CUDA device {index}; torch sees {torch.cuda.device_count()}. Try --device cpu."
        )
    device = torch.device("cuda", index)
    require_supported_card(device)
    return device


def require_supported_card(device: torch.device) -> None:
    """torch lists a card that it has no kernels for, and fails at the first operation."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise FastbirdError(f"{device} cannot be used ({first_line(error)}). Try --device cpu.") from error
        major, minor = torch.cuda.get_device_capability(device)
        raise FastbirdError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
            f"(sm_{major}{minor}), only for {', '.join(torch.cuda.get_arch_list())}. Install a build of torch that has "
            "(for a P100 or a V100, one for CUDA 12.6), choose another card, or use --device cpu."
        ) from error


@cache
def triton_problem(device: torch.device) -> str | None:
    """Why Triton cannot run on `device`, and the remedy. None if it can."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed. On Linux, it comes with torch's CUDA builds"
    if device.type != "cuda":
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted else "Triton needs a CUDA device. TRITON_INTERPRET=1 imitates one, slowly"
    # These two are looked for, since a cached kernel runs without them and the next one would not.
    compilers = os.environ.get("CC", "gcc clang").split()
    if not any(map(shutil.which, compilers)):
        return "Triton finds no C compiler. Install gcc (apt install gcc), or name one in CC"
    if not (Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h").exists():
        return f"Triton finds no Python headers. Install them (apt install python{sysconfig.get_python_version()}-dev)"
    try:
        _run_a_kernel(device)
    except Exception as error:  # the compiler, the linker and the driver share no base class
        return f"Triton fails on this card ({first_line(error)}). Install the Triton that this torch asks for"
    return None


def _run_a_kernel(device: torch.device) -> None:
    from fastbird.devices.triton_probe import write_one

    result = torch.zeros(1, device=device)
    write_one[(1,)](result)
    if result.item() != 1:
        raise RuntimeError("a trial kernel gave a wrong result")
