# mypy: ignore-errors
"""From the depthwise convolution's output to a narrow one: batch norm, activation, gate and a 1x1 convolution.

ReXNet activates after squeeze-excite's gate, with ReLU6; EfficientNet before it, with SiLU. The activated tensor is
never kept, and where the output is narrow it is never written: the matrix products activate as they load.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbird.network.fused.launching import (
    ALL_REGISTERS,
    VECTOR,
    Tile,
    Walk,
    has_fast_dot,
    is_hopper,
    launch,
    load_row,
    sigmoid,
    silu_and_slope,
    sized_kernel,
    store_sum,
    streaming_tile,
    tile_at,
    tiles,
    unit_bounds,
)
from fastbird.network.fused.norms import channel_sums, product_over_pixels
from fastbird.network.fused.tuning import tuned

_WIDEST_FUSED_OUTPUT = 128  # a program holds all output channels


@sized_kernel
def _pool_kernel(source, factors, means, vectors, pixels, span, spans, PIXELS: tl.constexpr, CHANNELS: tl.constexpr):
    C = vectors * VECTOR
    unit = tl.program_id(1)
    image, first, end = unit_bounds(unit, pixels, span, spans)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    scale = load_row(factors, 0, channel, C)
    shift = load_row(factors, 1, channel, C)
    actives = tl.zeros((PIXELS, CHANNELS), tl.float32)
    slopes = tl.zeros((PIXELS, CHANNELS), tl.float32)
    products = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for start in range(first, end, PIXELS):
        at, exists = tile_at(start, end, channel, C, PIXELS)
        value = tl.load(source + image * pixels * C + at, exists, 0).to(tl.float32)
        active, slope = silu_and_slope(value * scale + shift)
        actives += tl.where(exists, active, 0.0)
        slopes += tl.where(exists, slope, 0.0)
        products += slope * value
    store_sum(means, 3 * unit, channel, C, actives / pixels)
    store_sum(means, 3 * unit + 1, channel, C, slopes / pixels)
    store_sum(means, 3 * unit + 2, channel, C, products / pixels)


def pool_silu(source: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's mean of silu(batch_norm(source)) [N, C], and its derivatives by shift and scale [N, 2, C]."""
    walk = Walk(source, streaming_tile(source))
    means = factors.new_empty(walk.units, 3, source.shape[-1])
    launch(_pool_kernel, walk.grid, source, factors, means, **walk.options)
    means = walk.by_image(means)
    return means[:, 0], means[:, 1:]


@triton.jit
def _activated(value, factors, gates, image, channel, C, SILU: tl.constexpr):
    z = value.to(tl.float32) * load_row(factors, 0, channel, C) + load_row(factors, 1, channel, C)
    gate = load_row(gates, image, channel, C)
    active = z * sigmoid(z) * gate if SILU else tl.clamp(z * gate, 0.0, 6.0, tl.PropagateNan.ALL)
    return active.to(value.dtype)


@sized_kernel
def _activate_kernel(
    source, factors, gates, out, vectors, pixels, span, spans,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    C = vectors * VECTOR
    image, first, end = unit_bounds(tl.program_id(1), pixels, span, spans)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    for start in range(first, end, PIXELS):
        at, exists = tile_at(start, end, channel, C, PIXELS)
        value = tl.load(source + image * pixels * C + at, exists, 0)
        tl.store(out + image * pixels * C + at, _activated(value, factors, gates, image, channel, C, SILU), exists)


@sized_kernel
def _project_kernel(
    source,  # [N, pixels, C]
    factors,
    gates,  # [N, C]
    weight,  # [D, C]
    out,  # [N, pixels, D], written
    sums,  # [N * tiles, 2, D], written
    narrow_vectors, vectors, pixels,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, NARROW: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    C = vectors * VECTOR
    D = narrow_vectors * VECTOR
    unit = tl.program_id(0)
    image, start, end = unit_bounds(unit, pixels, PIXELS, tl.cdiv(pixels, PIXELS))
    narrow = tl.arange(0, NARROW)
    total = tl.zeros((PIXELS, NARROW), tl.float32)
    for chunk in range(tl.cdiv(C, CHANNELS)):
        channel = chunk * CHANNELS + tl.arange(0, CHANNELS)
        at, exists = tile_at(start, end, channel, C, PIXELS)
        value = tl.load(source + image * pixels * C + at, exists, 0)
        weight_at, weight_exists = tile_at(0, D, channel, C, NARROW)
        weights = tl.load(weight + weight_at, weight_exists, 0)
        active = _activated(value, factors, gates, image, channel, C, SILU)
        total = tl.dot(active, tl.trans(weights), total, input_precision="ieee")
    out_at, out_exists = tile_at(start, end, narrow, D, PIXELS)
    stored = total.to(out.dtype.element_ty)
    tl.store(out + image * pixels * D + out_at, stored, out_exists)
    total = tl.where(out_exists, stored.to(tl.float32), 0.0)  # batch norm sees what is stored
    store_sum(sums, 2 * unit, narrow, D, total)
    store_sum(sums, 2 * unit + 1, narrow, D, total * total)


def _is_fusable(weight: Tensor) -> bool:
    return len(weight) <= _WIDEST_FUSED_OUTPUT and has_fast_dot()


def _narrow_tile(weight: Tensor) -> int:
    return max(triton.next_power_of_2(len(weight)), 32)


def _forward_tiles(source: Tensor, factors, gates, weight: Tensor, silu) -> list[Tile | None]:
    if not _is_fusable(weight):
        return [None]
    return [*tiles(source, Tile(128, 32, warps=8, stages=3), Tile(64, 64, stages=2)), None]


@tuned(_forward_tiles)
def project(
    source: Tensor, factors: Tensor, gates: Tensor, weight: Tensor, silu: bool, tile: Tile | None
) -> tuple[Tensor, Tensor]:
    """The narrow output, and its sum and sum of squares [2, D]. With no `tile`, the product is cuBLAS's."""
    if not tile:
        walk = Walk(source, streaming_tile(source))
        active = torch.empty_like(source)
        launch(_activate_kernel, walk.grid, source, factors, gates, active, SILU=silu, **walk.options)
        out = active @ weight.T
        return out, channel_sums(out)
    N, H, W, C = source.shape
    D = len(weight)
    out = source.new_empty(N, H, W, D)
    sums = factors.new_empty(N * triton.cdiv(H * W, tile.pixels), 2, D)
    arguments = source, factors, gates, weight, out, sums, D // VECTOR.value, C // VECTOR.value, H * W
    shape = tile.pixels, tile.channels, _narrow_tile(weight), silu
    launch(_project_kernel, (len(sums),), *arguments, *shape, num_warps=tile.warps, num_stages=tile.stages)
    return out, sums.sum(0)


@triton.jit
def _accumulated(total, values):
    """Summing at once spares registers, but is cheap only in the layout of a matrix product."""
    return total + (tl.sum(values, 1, keep_dims=True) if total.shape[1] == 1 else values)


@sized_kernel
def _project_backward_kernel(
    source, factors, gates,  # as in the forward pass
    weight,  # [D, C]; or None, where the matrix products are left to the caller
    grad,  # [N, pixels, D]; with no weight, that of the activated tensor, [N, pixels, C]
    grad_source,  # written
    sums,  # [units, 3, C], written: the gradients of the shift, the scale and the gate
    result,  # written: the weight's gradient [programs, D, C]; with no weight, the activated tensor
    narrow_vectors, units, vectors, pixels, span, spans,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, NARROW: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    # Tiles are [channels, pixels] here. In a matrix product, a warp then owns its channels and sums alone.
    C = vectors * VECTOR
    D = narrow_vectors * VECTOR
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    is_channel = channel < C
    narrow = tl.arange(0, NARROW)
    scale = tl.load(factors + channel, is_channel, 0.0)[:, None]
    shift = tl.load(factors + C + channel, is_channel, 0.0)[:, None]
    grad_weight = tl.zeros((CHANNELS, NARROW), tl.float32)
    if weight is not None:
        weight_at = channel[:, None] + narrow[None, :] * C
        weight_exists = is_channel[:, None] & (narrow < D)[None, :]
        weights = tl.load(weight + weight_at, weight_exists, 0)

    # A program takes several units, so that there are few partial gradients of the weight.
    for unit in range(tl.program_id(1), units, tl.num_programs(1)):
        image, first, end = unit_bounds(unit, pixels, span, spans)
        gate = tl.load(gates + image * C + channel, is_channel, 0.0)[:, None]
        grad_shift = tl.zeros((CHANNELS, PIXELS if weight is None else 1), tl.float32)
        grad_scale = tl.zeros((CHANNELS, PIXELS if weight is None else 1), tl.float32)
        grad_gate = tl.zeros((CHANNELS, PIXELS if weight is None else 1), tl.float32)
        for start in range(first, end, PIXELS):
            pixel = start + tl.arange(0, PIXELS)[None, :]
            at = channel[:, None] + pixel * C
            exists = is_channel[:, None] & (pixel < end)
            value = tl.load(source + image * pixels * C + at, exists, 0).to(tl.float32)
            if weight is not None:
                narrow_at, narrow_exists = tile_at(start, end, narrow, D, PIXELS)
                narrow_grad = tl.load(grad + image * pixels * D + narrow_at, narrow_exists, 0)
                back = tl.dot(weights, tl.trans(narrow_grad), input_precision="ieee")
            else:
                back = tl.load(grad + image * pixels * C + at, exists, 0).to(tl.float32)

            z = value * scale + shift
            if SILU:
                ungated, slope = silu_and_slope(z)
                active = ungated * gate
                grad_gate = _accumulated(grad_gate, back * ungated)
                back *= gate * slope
            else:
                active = tl.clamp(z * gate, 0.0, 6.0, tl.PropagateNan.ALL)
                back = tl.where((active > 0) & (active < 6), back, 0.0)
                grad_gate = _accumulated(grad_gate, back * z)
                back *= gate
            grad_shift = _accumulated(grad_shift, back)
            grad_scale = _accumulated(grad_scale, back * value)
            tl.store(grad_source + image * pixels * C + at, (back * scale).to(source.dtype.element_ty), exists)

            rounded = active.to(source.dtype.element_ty)
            if weight is not None:
                grad_weight = tl.dot(rounded, narrow_grad, grad_weight, input_precision="ieee")
            else:
                tl.store(result + image * pixels * C + at, rounded, exists)
        tl.store(sums + 3 * unit * C + channel, tl.sum(grad_shift, 1), is_channel)
        tl.store(sums + (3 * unit + 1) * C + channel, tl.sum(grad_scale, 1), is_channel)
        tl.store(sums + (3 * unit + 2) * C + channel, tl.sum(grad_gate, 1), is_channel)
    if weight is not None:
        tl.store(result + tl.program_id(1) * D * C + weight_at, grad_weight, weight_exists)


def _backward_tiles(source: Tensor, factors, gates, weight: Tensor, silu, grad) -> list[Tile | None]:
    if not _is_fusable(weight) or (len(weight) > 64 and not is_hopper()):
        return [None]
    tile = Tile(32, 64, stages=3, programs=1024)
    return [*tiles(source, tile, tile._replace(programs=512), tile._replace(channels=128, warps=8)), None]


@tuned(_backward_tiles)
def project_backward(
    source: Tensor, factors: Tensor, gates: Tensor, weight: Tensor, silu: bool, grad: Tensor, tile: Tile | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the source, of each image's shift, scale and gate [N, 3, C], and of the weight."""
    D, C = weight.shape
    walk = Walk(source, tile or streaming_tile(source))
    grad_source = torch.empty_like(source)
    sums = factors.new_empty(walk.units, 3, C)
    if tile:
        units_each = max(1, walk.units * walk.chunks // tile.programs)
        programs = triton.cdiv(walk.units, units_each)
        result = factors.new_empty(programs, D, C)
        given = weight, grad
    else:
        programs = walk.units
        result = torch.empty_like(source)
        given = None, grad @ weight
    arguments = source, factors, gates, *given, grad_source, sums, result, D // VECTOR.value, walk.units
    shape = {"NARROW": _narrow_tile(weight) if tile else 1, "SILU": silu} | (ALL_REGISTERS if tile else {})
    launch(_project_backward_kernel, (walk.chunks, programs), *arguments, **shape, **walk.options)
    return grad_source, walk.by_image(sums), result.sum(0) if tile else product_over_pixels(grad, result)
