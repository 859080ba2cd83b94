# mypy: ignore-errors
"""A block's first 1x1 convolution, from narrow to wide.

It is linear, so the sums that its batch norm needs follow from the moments of its input, which is six times smaller.
So does the gradient that comes through those sums. The wide tensor is never read for either.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbird.network.fused.launching import (
    VECTOR,
    Tile,
    Walk,
    has_fast_dot,
    is_hopper,
    launch,
    load_row,
    sized_kernel,
    tile_at,
    tiles,
    unit_bounds,
)
from fastbird.network.fused.norms import load_shortcut, product_over_pixels
from fastbird.network.fused.tuning import tuned

# The largest weight [C, D] whose whole gradient a program can keep in registers.
_LARGEST_FUSED = 256, 32
_LARGEST_ON_HOPPER = 384, 64


def expansion_sums(weight: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """The output's sum and sum of squares [2, C], and its products with the input and with 1, [C, narrow + 1]."""
    rounded = weight.float()
    products = rounded @ moments.T
    return torch.stack([products[:, -1], (products[:, :-1] * rounded).sum(1)]), products


@sized_kernel
def _expand_backward_kernel(
    source,  # [N, pixels, D]
    weight,  # [C, D]
    grad,  # [N, pixels, C]
    feedback,  # [D, D]: how the source reaches its own gradient, through the output's variance
    constant,  # [D]
    grad_out,  # [N, pixels, out_vectors * 8]: of the block's output, whose first `kept` channels are the shortcut
    grad_source,  # written
    grad_weights,  # [units, C, D], written
    out_vectors, kept, narrow_vectors, vectors, pixels, span, spans,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, CHUNKS: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    C = vectors * VECTOR
    D = narrow_vectors * VECTOR
    unit = tl.program_id(1)
    image, first, end = unit_bounds(unit, pixels, span, spans)
    narrow = tl.arange(0, NARROW)
    at, exists = tile_at(0, D, narrow, D, NARROW)
    feedback_tile = tl.load(feedback + at, exists, 0)
    weights = ()
    totals = ()
    for chunk in tl.static_range(CHUNKS):
        at, exists = tile_at(chunk * CHANNELS, C, narrow, D, CHANNELS)
        weights += (tl.load(weight + at, exists, 0),)
        totals += (tl.zeros((CHANNELS, NARROW), tl.float32),)

    for start in range(first, end, PIXELS):
        narrow_at, narrow_exists = tile_at(start, end, narrow, D, PIXELS)
        value = tl.load(source + image * pixels * D + narrow_at, narrow_exists, 0)
        back = tl.dot(value, feedback_tile, input_precision="ieee")
        updated = ()
        for part in tl.static_range(CHUNKS):
            wide_at, wide_exists = tile_at(start, end, part * CHANNELS + tl.arange(0, CHANNELS), C, PIXELS)
            wide_grad = tl.load(grad + image * pixels * C + wide_at, wide_exists, 0)
            back = tl.dot(wide_grad, weights[part], back, input_precision="ieee")
            updated += (tl.dot(tl.trans(wide_grad), value, totals[part], input_precision="ieee"),)
        totals = updated
        back += load_row(constant, 0, narrow, D)
        back += load_shortcut(grad_out, image, start, end, narrow, pixels, out_vectors * VECTOR, kept, PIXELS)
        tl.store(grad_source + image * pixels * D + narrow_at, back.to(source.dtype.element_ty), narrow_exists)

    for chunk in tl.static_range(CHUNKS):
        at, exists = tile_at(chunk * CHANNELS, C, narrow, D, CHANNELS)
        tl.store(grad_weights + unit * C * D + at, totals[chunk], exists)


def _backward_tiles(source: Tensor, weight: Tensor, grad: Tensor, *_) -> list[Tile | None]:
    largest = _LARGEST_ON_HOPPER if is_hopper() else _LARGEST_FUSED
    if len(weight) > largest[0] or weight.shape[1] > largest[1] or not has_fast_dot():
        return [None]
    tile = Tile(32, 128, warps=8, stages=2, programs=512)
    return [*tiles(grad, tile, tile._replace(programs=1024)), None]


@tuned(_backward_tiles)
def _both_gradients(
    source: Tensor,
    weight: Tensor,
    grad: Tensor,
    feedback: Tensor,
    constant: Tensor,
    grad_out: Tensor | None,
    kept: int,
    tile: Tile | None,
) -> tuple[Tensor, Tensor]:
    """With a `tile`, the wide gradient is read once for both. With none, the products are cuBLAS's."""
    C, D = weight.shape
    if not tile:
        # The small terms come first, so that the large one is added to them in fp32.
        grad_source = torch.addmm(constant.to(source.dtype), source.view(-1, D), feedback)
        grad_source = grad_source.addmm_(grad.view(-1, C), weight).view_as(source)
        if kept:
            grad_source[..., :kept].add_(grad_out[..., :kept])
        return grad_source, product_over_pixels(grad, source)
    walk = Walk(grad, tile, chunks=1)
    grad_source = torch.empty_like(source)
    grad_weights = constant.new_empty(walk.units, C, D)
    if grad_out is None:
        grad_out = source.new_empty(VECTOR.value)  # never read, and spares compiling another kernel
    tensors = source, weight, grad, feedback, constant, grad_out, grad_source, grad_weights
    sizes = grad_out.shape[-1] // VECTOR.value, kept, D // VECTOR.value
    shape = {"CHUNKS": triton.cdiv(C, tile.channels), "NARROW": max(triton.next_power_of_2(D), 32)}
    launch(_expand_backward_kernel, walk.grid, *tensors, *sizes, **shape, **walk.options)
    return grad_source, grad_weights.sum(0)


def expand_backward(
    source: Tensor,
    moments: Tensor,
    weight: Tensor,
    products: Tensor,
    grad: Tensor,
    norm_grads: Tensor,
    grad_out: Tensor | None,
    kept: int,
    wants_source: bool,
) -> tuple[Tensor | None, Tensor]:
    """The gradients of the source, with its shortcut's added, and of the weight [C, D]."""
    constant = norm_grads[0]
    per_value = norm_grads[1][:, None]
    if wants_source:
        rounded = weight.float()
        feedback = (rounded.T @ (per_value * rounded)).to(source.dtype)  # in fp16 it needs the loss scaling
        grad_source, grad_weight = _both_gradients(source, weight, grad, feedback, constant @ rounded, grad_out, kept)
    else:
        grad_source = None
        grad_weight = product_over_pixels(grad, source)
    return grad_source, grad_weight.addcmul_(constant[:, None], moments[-1]).addcmul_(per_value, products[:, :-1])
