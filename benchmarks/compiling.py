"""Compiles the fused kernels for a card that need not be here, and fails if any spills registers.

python -m benchmarks.compiling [--card 90] [--arch rexnet150 ...] [--first-tiles] [--list]
"""

import argparse
import json
import re
import subprocess
import tempfile
import time

import torch
import triton

import fastbird
from benchmarks.absent_card import absent_card, meta_backbone
from fastbird.network.fused import launching, tuning
from fastbird.network.fused.mel import FusedMel
from fastbird.network.fused.networks import fused_pass

_SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 90: 227 << 10}  # for sm_80, that of its smaller relatives


def compiled_kernels(card: int, archs: list[str]) -> list[triton.compiler.CompiledKernel]:
    """All that training and validating these networks launch, specialised by Triton as it would on the card."""
    found, usual_run = [], triton.JITFunction.run

    def noting_run(*arguments, **options):
        found.append(usual_run(*arguments, **options))

    triton.JITFunction.run = noting_run
    dtype = torch.bfloat16 if card >= 80 else torch.float16
    with absent_card(card), launching.compiling_only():
        FusedMel(fastbird.Frontend(fastbird.load_recipe()).mel)(torch.zeros(2, 32_000))
        for arch in archs:
            backbone = meta_backbone(arch)
            fused = fused_pass(backbone)
            fused.tail.to(dtype)
            images = torch.empty(336, 1, 128, 313, dtype=dtype, device="meta")
            fused(images).sum().backward()
            backbone.eval()
            fused(images)
    kernels = [kernel.result() if hasattr(kernel, "result") else kernel for kernel in found]
    return list({kernel.hash: kernel for kernel in kernels}.values())


def resources(kernel: triton.compiler.CompiledKernel) -> dict:
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return {
        "kernel": kernel.name,
        "constants": [value for value in kernel.src.constants.values() if value is not None],
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": kernel.metadata.shared,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", type=int, default=90, help="compute capability, as in 75 for a T4")
    parser.add_argument("--arch", nargs="+", default=["rexnet150", "efficientnet_b2", "timm/efficientnet_b0"])
    parser.add_argument("--first-tiles", action="store_true", help="leave out those that only tuning may choose")
    parser.add_argument("--list", action="store_true", help="show every kernel")
    arguments = parser.parse_args()
    if arguments.first_tiles:
        tuning.is_compiling_only = lambda: False
    started = time.perf_counter()
    kernels = compiled_kernels(arguments.card, arguments.arch)
    seconds = time.perf_counter() - started
    found = [resources(kernel) for kernel in kernels]
    most_shared = _SHARED_BYTES.get(arguments.card, min(_SHARED_BYTES.values()))
    unfit = [each for each in found if each["spilled_bytes"] or each["shared_bytes"] > most_shared]
    for each in found if arguments.list else unfit:
        print(json.dumps(each))
    print(f"Triton {triton.__version__}, sm_{arguments.card}: {len(kernels)} kernels in {seconds:.1f} s")
    if unfit:
        raise SystemExit(f"{len(unfit)} kernels spill registers, or need more shared memory than the card has.")


if __name__ == "__main__":
    main()
