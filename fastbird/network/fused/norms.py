# mypy: ignore-errors
"""Batch norm in pieces: sums, the factors that follow from them, and the passes that end a block.

Factors are [4, C]: scale, shift, mean and 1 / deviation. A norm's gradients are [4, C] too: what its statistics add to
its input's gradient (a constant, and a multiple of the input), then the gradients of its weight and its bias.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from fastbird.network.fused.launching import (
    VECTOR,
    Tile,
    Walk,
    has_fast_dot,
    launch,
    load_row,
    sized_kernel,
    store_sum,
    streaming_tile,
    tile_at,
    tiles,
    unit_bounds,
)
from fastbird.network.fused.tuning import tuned

_BLOCK = 2048  # channels, for the kernels that have no pixels
_WIDEST_FUSED_GRAM = 64  # beyond it the partial matrices outweigh the passes that they save
_BUSY_BLOCKS = 264  # two for each multiprocessor of an H100


@sized_kernel
def _factors_kernel(
    sums, weight, bias, running_mean, running_var, factors, vectors, count, eps, momentum, BLOCK: tl.constexpr
):
    C = vectors * VECTOR
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = channel < C
    mean = tl.load(running_mean + channel, exists)
    variance = tl.load(running_var + channel, exists)
    if sums is not None:
        old_mean = mean
        old_variance = variance
        mean = tl.load(sums + channel, exists) / count
        variance = tl.maximum(tl.load(sums + C + channel, exists) / count - mean * mean, 0.0, tl.PropagateNan.ALL)
        unbiased = variance * count / (count - 1)
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), exists)
        tl.store(running_var + channel, old_variance + momentum * (unbiased - old_variance), exists)
    inverse = 1 / tl.sqrt(variance + eps)
    scale = tl.load(weight + channel, exists) * inverse
    tl.store(factors + channel, scale, exists)
    tl.store(factors + C + channel, tl.load(bias + channel, exists) - mean * scale, exists)
    tl.store(factors + 2 * C + channel, mean, exists)
    tl.store(factors + 3 * C + channel, inverse, exists)


def norm_factors(norm: nn.BatchNorm2d, sums: Tensor | None, source: Tensor) -> Tensor:
    """From the source's sum and sum of squares [2, C], which also move the running statistics; else from those."""
    C = source.shape[-1]
    factors = norm.weight.new_empty(4, C)
    tensors = sums, norm.weight, norm.bias, norm.running_mean, norm.running_var, factors
    sizes = C // VECTOR.value, float(source.numel() // C), norm.eps, norm.momentum
    launch(_factors_kernel, (triton.cdiv(C, _BLOCK),), *tensors, *sizes, BLOCK=_BLOCK, num_warps=8)
    return factors


@sized_kernel
def _factors_backward_kernel(factors, grad_factors, norm_grads, vectors, count, BLOCK: tl.constexpr):
    C = vectors * VECTOR
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = channel < C
    scale = tl.load(factors + channel, exists)
    mean = tl.load(factors + 2 * C + channel, exists)
    inverse = tl.load(factors + 3 * C + channel, exists)
    grad_bias = tl.load(grad_factors + channel, exists)
    grad_weight = (tl.load(grad_factors + C + channel, exists) - grad_bias * mean) * inverse
    per_value = -grad_weight * scale * inverse / count
    tl.store(norm_grads + channel, -grad_bias * scale / count - mean * per_value, exists)
    tl.store(norm_grads + C + channel, per_value, exists)
    tl.store(norm_grads + 2 * C + channel, grad_weight, exists)
    tl.store(norm_grads + 3 * C + channel, grad_bias, exists)


def norm_factors_backward(factors: Tensor, grad_factors: Tensor, source: Tensor) -> Tensor:
    """A norm's gradients, from those of its shift and its scale, [2, C]."""
    C = source.shape[-1]
    norm_grads = torch.empty_like(factors)
    arguments = factors, grad_factors, norm_grads, C // VECTOR.value, float(source.numel() // C)
    launch(_factors_backward_kernel, (triton.cdiv(C, _BLOCK),), *arguments, BLOCK=_BLOCK, num_warps=8)
    return norm_grads


@sized_kernel
def _sums_kernel(
    source, grad, survival, sums, vectors, pixels, span, spans, PIXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    C = vectors * VECTOR
    unit = tl.program_id(1)
    image, first, end = unit_bounds(unit, pixels, span, spans)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    products = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for start in range(first, end, PIXELS):
        at, exists = tile_at(start, end, channel, C, PIXELS)
        value = tl.load(source + image * pixels * C + at, exists, 0).to(tl.float32)
        other = value
        if grad is not None:
            other = tl.load(grad + image * pixels * C + at, exists, 0).to(tl.float32) * tl.load(survival + image)
        total += other
        products += other * value
    store_sum(sums, 2 * unit, channel, C, total)
    store_sum(sums, 2 * unit + 1, channel, C, products)


def channel_sums(source: Tensor, grad: Tensor | None = None, survival: Tensor | None = None) -> Tensor:
    """[2, C]: the sums of g and of g * source, where g is grad * survival, or else the source."""
    walk = Walk(source, streaming_tile(source))
    sums = source.new_empty(walk.units, 2, source.shape[-1], dtype=torch.float32)
    launch(_sums_kernel, walk.grid, source, grad, survival, sums, **walk.options)
    return sums.sum(0)


def product_over_pixels(left: Tensor, right: Tensor) -> Tensor:
    """left^T right in fp32, from [N, H, W, A] and [N, H, W, B]. Split by images, to keep the whole card busy."""
    N = len(left)
    A = left.shape[-1]
    B = right.shape[-1]
    wanted = _BUSY_BLOCKS / (triton.cdiv(A, 128) * triton.cdiv(B, 128))
    parts = next((parts for parts in range(1, N) if N % parts == 0 and parts >= wanted), N)
    options = {} if left.dtype == torch.float32 else {"out_dtype": torch.float32}
    return torch.bmm(left.view(parts, -1, A).mT, right.view(parts, -1, B), **options).sum(0)


def moments_of(source: Tensor) -> Tensor:
    """[C + 1, C]: the Gram matrix of the pixels, and their sum."""
    return torch.cat([product_over_pixels(source, source), channel_sums(source)[:1]])


@triton.jit
def load_shortcut(shortcut, image, start, end, channel, pixels, C, kept, PIXELS: tl.constexpr):
    """A tile of a tensor with C channels, zero from channel `kept` on."""
    at, exists = tile_at(start, end, channel, C, PIXELS)
    values = tl.load(shortcut + image * pixels * C + at, exists & (kept > 0), 0)  # a mask by `kept` would split loads
    return tl.where((channel < kept)[None, :], values.to(tl.float32), 0.0)


@sized_kernel
def _norm_and_add_kernel(
    source,  # [N, pixels, C]
    factors,
    survival,  # [N]
    shortcut,  # [N, pixels, narrow_vectors * 8]
    out,  # as the source, written
    moments,  # [units, C + 1, C], written; or None. A program then has all channels.
    narrow_vectors, kept, vectors, pixels, span, spans,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    C = vectors * VECTOR
    unit = tl.program_id(1)
    image, first, end = unit_bounds(unit, pixels, span, spans)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    scale = load_row(factors, 0, channel, C) * tl.load(survival + image)
    shift = load_row(factors, 1, channel, C) * tl.load(survival + image)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    gram = tl.zeros((CHANNELS, CHANNELS) if moments is not None else (1, 1), tl.float32)
    for start in range(first, end, PIXELS):
        at, exists = tile_at(start, end, channel, C, PIXELS)
        value = tl.load(source + image * pixels * C + at, exists, 0).to(tl.float32) * scale + shift
        value += load_shortcut(shortcut, image, start, end, channel, pixels, narrow_vectors * VECTOR, kept, PIXELS)
        stored = tl.where(exists, value, 0.0).to(out.dtype.element_ty)
        tl.store(out + image * pixels * C + at, stored, exists)
        if moments is not None:
            total += stored.to(tl.float32)
            gram = tl.dot(tl.trans(stored), stored, gram, input_precision="ieee")
    if moments is not None:
        moments += unit * (C + 1) * C
        at, exists = tile_at(0, C, channel, C, CHANNELS)
        tl.store(moments + at, gram, exists)
        store_sum(moments, C, channel, C, total)


def _gram_tiles(source: Tensor, factors, survival, shortcut, kept, wants_moments: bool) -> list[Tile | None]:
    C = source.shape[-1]
    if not (wants_moments and C <= _WIDEST_FUSED_GRAM and has_fast_dot()):
        return [None]
    tile = Tile(64, 32, programs=1024) if C <= 32 else Tile(32, 64, programs=1024)
    return [*tiles(source, tile, tile._replace(programs=256)), None]


@tuned(_gram_tiles)
def norm_and_add(
    source: Tensor,
    factors: Tensor,
    survival: Tensor,
    shortcut: Tensor | None,
    kept: int,
    wants_moments: bool,
    tile: Tile | None,
) -> tuple[Tensor, Tensor | None]:
    """batch_norm(source) * survival + the first `kept` channels of the shortcut, and the moments of that.

    `survival` is drop path's factor for each image. With no `tile`, the moments take passes of their own.
    """
    C = source.shape[-1]
    walk = Walk(source, tile or streaming_tile(source))
    out = torch.empty_like(source)
    moments = factors.new_empty(walk.units, C + 1, C) if tile else None
    if shortcut is None:
        shortcut = source.new_empty(VECTOR.value)  # never read, and spares compiling another kernel
    arguments = source, factors, survival, shortcut, out, moments, shortcut.shape[-1] // VECTOR.value, kept
    launch(_norm_and_add_kernel, walk.grid, *arguments, **walk.options)
    if tile:
        return out, moments.sum(0)
    return out, moments_of(out) if wants_moments else None


@sized_kernel
def _norm_backward_kernel(
    source, factors, survival, grad, norm_grads, grad_source, vectors, pixels, span, spans,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    C = vectors * VECTOR
    image, first, end = unit_bounds(tl.program_id(1), pixels, span, spans)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    scale = load_row(factors, 0, channel, C) * tl.load(survival + image)
    constant = load_row(norm_grads, 0, channel, C)
    per_value = load_row(norm_grads, 1, channel, C)
    for start in range(first, end, PIXELS):
        at, exists = tile_at(start, end, channel, C, PIXELS)
        value = tl.load(source + image * pixels * C + at, exists, 0).to(tl.float32)
        direct = tl.load(grad + image * pixels * C + at, exists, 0).to(tl.float32)
        whole = direct * scale + constant + per_value * value
        tl.store(grad_source + image * pixels * C + at, whole.to(source.dtype.element_ty), exists)


def norm_backward(source: Tensor, factors: Tensor, survival: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of `norm_and_add`'s result: the source's gradient, and the norm's."""
    norm_grads = norm_factors_backward(factors, channel_sums(source, grad, survival), source)
    walk = Walk(source, streaming_tile(source))
    grad_source = torch.empty_like(source)
    launch(_norm_backward_kernel, walk.grid, source, factors, survival, grad, norm_grads, grad_source, **walk.options)
    return grad_source, norm_grads
