# mypy: ignore-errors
"""Batch norm's scaling, SiLU, a depthwise convolution and the next batch norm's sums, in one pass each way.

A lane owns V neighbouring channels of one image. It holds a strip of R output rows in registers and walks along
the width, so each input is loaded and activated about once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbird.network.fused.launching import ALL_REGISTERS, INTERPRETED, launch, sigmoid, silu_and_slope
from fastbird.network.fused.tuning import tuned

_LANES = 128
_strip_kernel = triton.jit(do_not_specialize=["N", "H", "W", "Ho", "Wo", "groups", "columns"])


class Strip(NamedTuple):
    rows: int
    channels: int  # of a lane
    columns: int  # the most that one program walks


# By kernel size and stride. Shorter walks give a small batch enough programs, and need no other compiled kernel.
FORWARD_STRIPS = {
    (3, 1): [Strip(4, 4, 40), Strip(4, 4, 10), Strip(2, 4, 40)],
    (3, 2): [Strip(2, 4, 40), Strip(2, 4, 10), Strip(1, 4, 40)],
    (5, 1): [Strip(4, 2, 40), Strip(4, 2, 10), Strip(2, 2, 40)],
    (5, 2): [Strip(2, 2, 40), Strip(2, 2, 10), Strip(1, 2, 40)],
}
BACKWARD_STRIPS = {
    (3, 1): [Strip(4, 2, 80), Strip(4, 2, 20), Strip(2, 2, 80)],
    (3, 2): [Strip(2, 2, 80), Strip(2, 2, 20), Strip(1, 4, 80)],
    (5, 1): [Strip(2, 2, 80), Strip(2, 2, 20), Strip(2, 1, 80)],
    (5, 2): [Strip(2, 2, 80), Strip(2, 2, 20), Strip(1, 2, 80)],
}


@triton.jit
def _lane_channels(N, groups, LANES: tl.constexpr, V: tl.constexpr):
    """Each lane's image [LANES, 1] and channels [LANES, V]. Spare lanes repeat the last one, so none needs a mask."""
    lane = tl.minimum(tl.program_id(2) * LANES + tl.arange(0, LANES), N * groups - 1)
    return (lane // groups).to(tl.int64)[:, None], (lane % groups)[:, None] * V + tl.arange(0, V)[None, :]


@triton.jit
def _inside(y, x, H, W):
    return (y >= 0) & (y < H) & (x >= 0) & (x < W)


@triton.jit
def _load_taps(all_taps, channel, C, K: tl.constexpr):
    taps = ()
    for tap in tl.static_range(K * K):
        taps += (tl.load(all_taps + tap * C + channel),)
    return taps


@_strip_kernel
def _depthwise_kernel(
    source,  # [N, H, W, C]
    factors,  # [4, C] of the source's batch norm, or None where the source is used as it is
    all_taps,  # [K * K, C]
    out,  # [N, Ho, Wo, C], written
    sums,  # [programs, N, 2, C], written
    N, H, W, Ho, Wo, groups, columns,
    K: tl.constexpr, S: tl.constexpr, R: tl.constexpr, V: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    PAD: tl.constexpr = K // 2
    OPEN: tl.constexpr = (K + S - 1) // S  # output columns that one step adds to
    ROWS: tl.constexpr = (R - 1) * S + K
    C = groups * V
    image, channel = _lane_channels(N, groups, LANES, V)
    source += image * H * W * C + channel
    out += image * Ho * Wo * C + channel
    if factors is not None:
        scale = tl.load(factors + channel)
        shift = tl.load(factors + C + channel)
    taps = _load_taps(all_taps, channel, C, K)
    top = tl.program_id(0) * R
    first = tl.program_id(1) * columns
    zero = tl.zeros((LANES, V), tl.float32)
    total = zero
    squares = zero
    unfinished = ()
    for _ in tl.static_range((OPEN - 1) * R):
        unfinished += (zero,)

    for step in range(first, tl.minimum(first + columns, Wo) + OPEN - 1):
        active = ()  # S columns of ROWS
        for column in tl.static_range(S):
            for row in tl.static_range(ROWS):
                y = S * top - PAD + row
                x = S * step - PAD + column
                inside = _inside(y, x, H, W)
                z = tl.load(source + (y * W + x) * C, inside, 0).to(tl.float32)
                if factors is not None:
                    z = z * scale + shift
                    z = tl.where(inside, z * sigmoid(z), 0.0)
                active += (z,)
        carried = ()
        for lag in tl.static_range(OPEN):  # output column step - lag
            for row in tl.static_range(R):
                value = zero
                if lag > 0:
                    value = unfinished[(lag - 1) * R + row]
                for column in tl.static_range(S):
                    if S * lag + column < K:
                        for ky in tl.static_range(K):
                            value += taps[ky * K + S * lag + column] * active[column * ROWS + S * row + ky]
                if lag < OPEN - 1:
                    carried += (value,)
                else:
                    wanted = (step - lag >= first) & (top + row < Ho)
                    stored = value.to(out.dtype.element_ty)
                    tl.store(out + ((top + row) * Wo + step - lag) * C, stored, wanted)
                    value = tl.where(wanted, stored.to(tl.float32), 0.0)  # batch norm sees what is stored
                    total += value
                    squares += value * value
        unfinished = carried

    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    sums += (program * N + image) * 2 * C + channel
    tl.store(sums, total)
    tl.store(sums + C, squares)


@triton.jit
def _gradient_column(grad, out, terms, top, x, Ho, Wo, C, ROWS: tl.constexpr, POOLS_SILU: tl.constexpr):
    """The output's whole gradient: what came directly, through its batch norm's sums, and through the pooling.

    The last two are tiny. Added to a tensor in bf16 they would be rounded away, so they join here, in fp32.
    """
    constant, per_value, per_slope, scale, shift = terms
    column = ()
    for row in tl.static_range(ROWS):
        inside = _inside(top + row, x, Ho, Wo)
        at = ((top + row) * Wo + x) * C
        value = tl.load(out + at, inside, 0).to(tl.float32)
        whole = tl.load(grad + at, inside, 0).to(tl.float32) + constant + per_value * value
        if POOLS_SILU:
            _, slope = silu_and_slope(value * scale + shift)
            whole += per_slope * slope
        column += (tl.where(inside, whole, 0.0),)
    return column


@_strip_kernel
def _depthwise_backward_kernel(
    source, factors, all_taps, out,  # as in the forward pass
    out_factors,  # [4, C] of the output's batch norm
    grad,  # [N, Ho, Wo, C]
    norm_grads,  # [4, C] of the output's batch norm
    grad_pooled,  # [N, C]
    grad_source,  # [N, H, W, C], written
    sums,  # [programs * N, 2 + K * K, C], written
    N, H, W, Ho, Wo, groups, columns,
    K: tl.constexpr, S: tl.constexpr, R: tl.constexpr, V: tl.constexpr, LANES: tl.constexpr, POOLS_SILU: tl.constexpr,
):  # fmt: skip
    PAD: tl.constexpr = K // 2
    BEFORE: tl.constexpr = PAD // S  # outputs that reach an input lie this far before and after its own
    AFTER: tl.constexpr = (S - 1 + PAD) // S
    ROWS: tl.constexpr = BEFORE + R + AFTER
    C = groups * V
    image, channel = _lane_channels(N, groups, LANES, V)
    source += image * H * W * C + channel
    grad_source += image * H * W * C + channel
    out += image * Ho * Wo * C + channel
    grad += image * Ho * Wo * C + channel
    if factors is not None:
        scale = tl.load(factors + channel)
        shift = tl.load(factors + C + channel)
    taps = _load_taps(all_taps, channel, C, K)

    out_scale = tl.load(out_factors + channel)
    per_slope = tl.load(grad_pooled + image * C + channel) * out_scale / (Ho * Wo)
    constant = tl.load(norm_grads + channel)
    if not POOLS_SILU:  # the slope is 1
        constant += per_slope
    terms = constant, tl.load(norm_grads + C + channel), per_slope, out_scale, tl.load(out_factors + C + channel)

    top = tl.program_id(0) * R
    first = tl.program_id(1) * columns
    zero = tl.zeros((LANES, V), tl.float32)
    grad_shift = zero
    grad_scale = zero
    grad_taps = ()
    for _ in tl.static_range(K * K):
        grad_taps += (zero,)
    kept = ()
    for column in tl.static_range(BEFORE + AFTER):
        kept += _gradient_column(grad, out, terms, top - BEFORE, first - BEFORE + column, Ho, Wo, C, ROWS, POOLS_SILU)

    for step in range(first, tl.minimum(first + columns, Wo)):
        loaded = ()  # all loads come first: none can move past a store
        for across in tl.static_range(S):
            for row in tl.static_range(S * R):
                inside = _inside(S * top + row, S * step + across, H, W)
                loaded += (tl.load(source + ((S * top + row) * W + S * step + across) * C, inside, 0),)
        window = kept + _gradient_column(grad, out, terms, top - BEFORE, step + AFTER, Ho, Wo, C, ROWS, POOLS_SILU)
        for across in tl.static_range(S):
            for row in tl.static_range(S * R):
                y = S * top + row
                x = S * step + across
                inside = _inside(y, x, H, W)
                value = loaded[across * S * R + row].to(tl.float32)
                active = value
                if factors is not None:
                    z = value * scale + shift
                    gate = tl.where(inside, sigmoid(z), 0.0)
                    active = z * gate
                back = zero
                updated = ()
                for ky in tl.static_range(K):
                    for kx in tl.static_range(K):
                        grad_tap = grad_taps[ky * K + kx]
                        if (row + PAD + S * K - ky) % S == 0 and (across + PAD + S * K - kx) % S == 0:
                            reaching = window[
                                (across + PAD + S * BEFORE - kx) // S * ROWS + (row + PAD + S * BEFORE - ky) // S
                            ]
                            back += taps[ky * K + kx] * reaching
                            grad_tap += active * reaching
                        updated += (grad_tap,)
                grad_taps = updated
                if factors is not None:
                    back *= gate + active * (1 - gate)
                    grad_shift += back
                    grad_scale += back * value
                    back *= scale
                tl.store(grad_source + (y * W + x) * C, back.to(source.dtype.element_ty), inside)
        kept = ()
        for at in tl.static_range((BEFORE + AFTER) * ROWS):
            kept += (window[ROWS + at],)

    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    sums += (program * N + image) * (2 + K * K) * C + channel
    tl.store(sums, grad_shift)
    tl.store(sums + C, grad_scale)
    for tap in tl.static_range(K * K):
        tl.store(sums + (2 + tap) * C, grad_taps[tap])


def taps_of(weight: Tensor) -> Tensor:  # [C, 1, K, K] to [K, K, C]
    return weight[:, 0].permute(1, 2, 0).contiguous()


def _layout(source: Tensor, out: Tensor, taps: Tensor, stride: int, tile: Strip) -> tuple[tuple[int, ...], dict]:
    N, H, W, C = source.shape
    _, Ho, Wo, _ = out.shape
    groups = C // tile.channels
    lanes = triton.next_power_of_2(N * groups) if INTERPRETED else _LANES
    walks = triton.cdiv(Wo, tile.columns)
    grid = triton.cdiv(Ho, tile.rows), walks, triton.cdiv(N * groups, lanes)
    sizes = {"N": N, "H": H, "W": W, "Ho": Ho, "Wo": Wo, "groups": groups, "columns": triton.cdiv(Wo, walks)}
    return grid, sizes | {"K": len(taps), "S": stride, "R": tile.rows, "V": tile.channels, "LANES": lanes}


@tuned(lambda source, factors, taps, stride: FORWARD_STRIPS[len(taps), stride])
def depthwise(source: Tensor, factors: Tensor | None, taps: Tensor, stride: int, tile: Strip) -> tuple[Tensor, Tensor]:
    """The convolution of silu(batch_norm(source)), and each image's sum and sum of squares of it, [N, 2, C]."""
    N, H, W, C = source.shape
    out = source.new_empty(N, triton.cdiv(H, stride), triton.cdiv(W, stride), C)
    grid, options = _layout(source, out, taps, stride, tile)
    sums = taps.new_empty(grid[0] * grid[1], N, 2, C)
    launch(_depthwise_kernel, grid, source, factors, taps, out, sums, **options)
    return out, sums.sum(0) if len(sums) > 1 else sums[0]


@tuned(lambda source, factors, taps, stride, *_: BACKWARD_STRIPS[len(taps), stride])
def depthwise_backward(
    source: Tensor,
    factors: Tensor | None,
    taps: Tensor,
    stride: int,
    out: Tensor,
    out_factors: Tensor,
    grad: Tensor,
    norm_grads: Tensor,
    grad_pooled: Tensor,
    pools_silu: bool,
    tile: Strip,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the source, of its shift and scale [2, C], and of the weight [C, 1, K, K].

    `grad_pooled` is that of each image's mean of batch_norm(out), or with `pools_silu` of the SiLU of it.
    """
    N, _, _, C = source.shape
    K = len(taps)
    grid, options = _layout(source, out, taps, stride, tile)
    grad_source = torch.empty_like(source)
    sums = taps.new_empty(grid[0] * grid[1] * N, 2 + K * K, C)
    tensors = source, factors, taps, out, out_factors, grad, norm_grads, grad_pooled, grad_source, sums
    launch(_depthwise_backward_kernel, grid, *tensors, POOLS_SILU=pools_silu, **options, **ALL_REGISTERS)
    sums = sums.sum(0)
    return grad_source, sums[:2], sums[2:].T.reshape(C, 1, K, K)
