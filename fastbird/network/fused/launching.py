# mypy: ignore-errors
"""Launching kernels: how a tensor is shared among programs, and compiling many kernels at once."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbird import host

INTERPRETED = triton.knobs.runtime.interpret
VECTOR = tl.constexpr(8)  # channels in one 16-byte load

# No value of these arguments causes recompiling. A width comes in vectors, so that its alignment is known.
_SIZES = ["vectors", "narrow_vectors", "out_vectors", "pixels", "span", "spans", "units", "kept"]
sized_kernel = triton.jit(do_not_specialize=_SIZES)

ALL_REGISTERS = {"maxnreg": 255}  # or the assembler spills a few, to fit one more program

_compiling_only = False  # not a context variable, since the backward pass has a thread of its own


def launch(kernel, grid: tuple[int, ...], *arguments, **options) -> None:
    kernel.run(*arguments, grid=grid, warmup=_compiling_only, enable_fp_fusion=True, **options)


def is_compiling_only() -> bool:
    return _compiling_only


@contextmanager
def compiling_only() -> Iterator[None]:
    """Inside, launches compile their kernels on all cores and run nothing, so their results are undefined."""
    global _compiling_only
    with (
        ThreadPoolExecutor(host.cores()) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),  # a kernel that fails does so again when it is run
        torch.autograd.set_multithreading_enabled(False),  # Triton's mode holds for this thread alone
    ):
        _compiling_only = True
        try:
            yield
        finally:
            _compiling_only = False


def _capability() -> int:
    """The card's, as in 90 for an H100. The interpreter imitates that one."""
    return 90 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


def has_fast_dot() -> bool:
    """Before Ampere, Triton's matrix products leave the tensor cores idle."""
    return _capability() >= 80


def is_hopper() -> bool:
    """Its matrix products read their operands from shared memory, which leaves registers for larger tiles."""
    return _capability() == 90


class Tile(NamedTuple):
    """What a program holds at a time."""

    pixels: int
    channels: int
    warps: int = 4
    stages: int = 1  # loads in flight ahead of a loop's arithmetic
    programs: int = 2048  # about as many as are launched


def tiles(source: Tensor, *choices: Tile) -> list[Tile]:
    whole = whole_image_tile(source)
    return [whole] if whole else list(choices)


def whole_image_tile(source: Tensor) -> Tile | None:
    """The interpreter pays for each operation and not for its size, so it takes tiles as large as it can."""
    if not INTERPRETED:
        return None
    _, height, width, channels = source.shape
    return Tile(min(triton.next_power_of_2(height * width), 512), triton.next_power_of_2(channels), programs=1)


def streaming_tile(source: Tensor) -> Tile:
    """For a kernel with no matrix product, which any tile of this size keeps at the memory's speed."""
    return tiles(source, Tile(64, 32) if source.shape[-1] <= 32 else Tile(32, 64))[0]


class Walk:
    """Cuts each image into `spans` runs of pixels, the units of work, and the channels into `chunks`."""

    def __init__(self, source: Tensor, tile: Tile, chunks: int | None = None) -> None:
        images, height, width, channels = source.shape
        pixels = height * width
        self.chunks = chunks or triton.cdiv(channels, tile.channels)
        wanted_spans = triton.cdiv(tile.programs, images * self.chunks)
        span = triton.cdiv(pixels, wanted_spans * tile.pixels) * tile.pixels
        self.spans = triton.cdiv(pixels, span)
        self.units = images * self.spans
        self.grid = self.chunks, self.units
        self.options = {
            "vectors": channels // VECTOR.value,
            "pixels": pixels,
            "span": span,
            "spans": self.spans,
            "PIXELS": tile.pixels,
            "CHANNELS": tile.channels,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }

    def by_image(self, sums: Tensor) -> Tensor:  # [units, ...] to [N, ...]
        return sums.unflatten(0, (-1, self.spans)).sum(1) if self.spans > 1 else sums


@triton.jit
def unit_bounds(unit, pixels, span, spans):
    """A unit's image, its first pixel and the pixel after its last."""
    first = unit % spans * span
    return (unit // spans).to(tl.int64), first, tl.minimum(first + span, pixels)


@triton.jit
def tile_at(start, end, channel, C, PIXELS: tl.constexpr):
    """Offsets from the start of an image, and which of them exist. Both are [PIXELS, channels]."""
    pixel = start + tl.arange(0, PIXELS)[:, None]
    return pixel * C + channel[None, :], (pixel < end) & (channel < C)[None, :]


@triton.jit
def load_row(matrix, row, channel, C):
    """[1, channels] of a matrix with C columns, and zeros past its last."""
    return tl.load(matrix + row * C + channel[None, :], (channel < C)[None, :], 0.0)


@triton.jit
def store_sum(matrix, row, channel, C, values):
    """Sum [pixels, channels] over its pixels, into a row of a matrix with C columns."""
    tl.store(matrix + row * C + channel, tl.sum(values, 0), channel < C)


_HAS_TANH = tl.constexpr(not INTERPRETED)


@triton.jit
def sigmoid(z):
    if _HAS_TANH:  # one instruction, and exact enough for half precision
        return 0.5 + 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * z], tl.float32, True, 1)
    return 1 / (1 + tl.exp(tl.minimum(-z, 80.0)))


@triton.jit
def silu_and_slope(z):
    gate = sigmoid(z)
    active = z * gate
    return active, gate + active * (1 - gate)
