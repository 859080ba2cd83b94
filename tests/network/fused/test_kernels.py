"""Each kernel against autograd in float64: on the GPU where there is one, and otherwise under Triton's interpreter."""

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import fastbird
from tests.kernel_checks import DEVICE, HALF_PRECISIONS, guard_buffers, imitate_half_precision, relative_error

pytest.importorskip("triton")
from fastbird.network.fused import depthwise, expansion, launching, norms, projection
from fastbird.network.fused.mel import FusedMel

BOUNDS = {torch.float32: 2e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
dtypes = st.sampled_from([torch.float32, *HALF_PRECISIONS])
widths = st.integers(1, 10).map(lambda vectors: 8 * vectors)
grids = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 13))  # N, H, W


def examples(count):
    return settings(max_examples=count * (10 if DEVICE == "cuda" else 1), phases=[Phase.explicit, Phase.generate])


@pytest.fixture(autouse=True)
def as_on_a_card(monkeypatch):
    guard_buffers(monkeypatch)
    imitate_half_precision(monkeypatch)
    monkeypatch.setattr(launching, "whole_image_tile", lambda _: None)
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def exact(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def assert_all_close(found, wanted, dtype):
    for place, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert ours.shape == theirs.shape
        assert relative_error(ours, theirs) < BOUNDS[dtype], place


def sums_and_squares(values, axes=(0, 1, 2)):
    return torch.stack([values.double().sum(axes), values.double().square().sum(axes)], dim=-2)


def moments(values):
    rows = values.double().flatten(0, 2)
    return torch.cat([rows.T @ rows, rows.sum(0, keepdim=True)])


def with_each_tile(function, *arguments):
    """Each candidate's result. Half as many programs as images makes each take several."""
    candidates = list(function.candidates_for(*arguments))
    if isinstance(candidates[0], launching.Tile):
        candidates.append(candidates[0]._replace(programs=1))
    return [function.__wrapped__(*arguments, tile=tile) for tile in candidates]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5])
@examples(3)
@given(grid=grids, width=widths, dtype=dtypes, activates=st.booleans(), silu=st.booleans(), choice=st.integers(0, 2))
@example(grid=(2, 1, 23), width=8, dtype=torch.float32, activates=True, silu=True, choice=1)
@example(grid=(2, 7, 3), width=24, dtype=HALF_PRECISIONS[0], activates=True, silu=False, choice=2)
def test_depthwise(size, stride, grid, width, dtype, activates, silu, choice):
    source, weight = normal(*grid, width, dtype=dtype), normal(width, 1, size, size)
    factors, out_factors, norm_grads = normal(4, width), normal(4, width) / 4, normal(4, width) / 10
    inputs = source, factors if activates else None, depthwise.taps_of(weight), stride
    out, sums = depthwise.depthwise.__wrapped__(*inputs, tile=depthwise.FORWARD_STRIPS[size, stride][choice])

    x, scale, shift, taps = exact(source, factors[0], factors[1], weight)
    active = functional.silu(x * scale + shift) if activates else x
    wanted = functional.conv2d(active.permute(0, 3, 1, 2), taps, None, stride, size // 2, 1, width).permute(0, 2, 3, 1)
    assert_all_close([out, sums], [wanted, sums_and_squares(out, (1, 2))], dtype)

    grad, grad_pooled = torch.randn_like(out), normal(grid[0], width)
    found = depthwise.depthwise_backward.__wrapped__(
        *inputs, out, out_factors, grad, norm_grads, grad_pooled, silu, depthwise.BACKWARD_STRIPS[size, stride][choice]
    )
    normed = wanted * out_factors[0] + out_factors[1]
    pooled = (functional.silu(normed) if silu else normed).mean((1, 2))
    loss = (wanted * (grad + norm_grads[0] + norm_grads[1] * wanted / 2)).sum() + (pooled * grad_pooled).sum()
    grad_x, grad_taps, *grad_factors = torch.autograd.grad(loss, [x, taps, shift, scale], materialize_grads=True)
    assert_all_close(found, [grad_x, torch.stack(grad_factors), grad_taps], dtype)


@examples(8)
@given(
    grid=grids.filter(lambda grid: grid[0] * grid[1] * grid[2] > 7), width=widths, dtype=dtypes, share=st.floats(0, 1)
)
@example(grid=(2, 1, 131), width=48, dtype=torch.float32, share=0.86)
def test_batch_norm_with_drop_path_and_a_shortcut(grid, width, dtype, share):
    kept = round(share * width)
    source, grad = normal(*grid, width, dtype=dtype) + 1, normal(*grid, width, dtype=dtype)
    shortcut = normal(*grid, kept + -kept % 8, dtype=dtype) if kept else None
    survival = torch.tensor([1.25, 0, 1.25], device=DEVICE)[: grid[0]]
    norm, reference = (torch.nn.BatchNorm2d(width, device=DEVICE) for _ in range(2))
    norm.weight.data, norm.bias.data = normal(width), normal(width)
    reference.double().load_state_dict(norm.state_dict())

    (x,) = exact(source)
    wanted = reference(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) * survival[:, None, None, None]
    if kept:
        wanted = wanted + functional.pad(shortcut[..., :kept], (0, width - kept))
    factors = norms.norm_factors(norm, norms.channel_sums(source), source)
    assert_all_close([norm.running_mean, norm.running_var], [reference.running_mean, reference.running_var], dtype)
    for out, its_moments in with_each_tile(norms.norm_and_add, source, factors, survival, shortcut, kept, True):
        assert_all_close([out], [wanted], dtype)
        assert_all_close([its_moments], [moments(out)], torch.float32)

    grad_source, norm_grads = norms.norm_backward(source, factors, survival, grad)
    gradients = torch.autograd.grad(wanted, [x, reference.weight, reference.bias], grad.double())
    assert_all_close([grad_source, *norm_grads[2:]], gradients, dtype)

    scale, shift = norms.norm_factors(norm, None, source)[:2]
    assert_all_close([source * scale + shift], [reference.eval()(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)], dtype)


@examples(6)
@given(grid=grids, narrow=widths, times=st.integers(1, 6), dtype=dtypes, share=st.floats(0, 1))
@example(grid=(2, 3, 23), narrow=48, times=5, dtype=torch.float32, share=0.86)
def test_expansion(grid, narrow, times, dtype, share):
    kept, wide = round(share * narrow), times * narrow
    source, weight = normal(*grid, narrow, dtype=dtype), normal(wide, narrow, dtype=dtype) / 8
    grad, grad_out = normal(*grid, wide, dtype=dtype), normal(*grid, narrow + 16, dtype=dtype)
    norm_grads, its_moments = normal(4, wide) / 4, norms.moments_of(source)
    x, w = exact(source, weight)
    out = x @ w.T
    sums, products = expansion.expansion_sums(weight, its_moments)
    assert_all_close([its_moments, sums], [moments(source), sums_and_squares(out)], torch.float32)

    loss = (out * (grad + norm_grads[0] + norm_grads[1] * out / 2)).sum() + (x * grad_out[..., :narrow])[
        ..., :kept
    ].sum()
    wanted = torch.autograd.grad(loss, [x, w])
    arguments = source, its_moments, weight, products, grad, norm_grads, grad_out if kept else None, kept
    for place in range(len(expansion._both_gradients.candidates_for(source, weight, grad))):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fastbird.network.fused.tuning._chosen", Always(place))
            assert_all_close(expansion.expand_backward(*arguments, True), wanted, dtype)
    assert_all_close(expansion.expand_backward(*arguments, False)[1:], wanted[1:], dtype)


class Always:
    def __init__(self, place):
        self.get = lambda *_: place


@pytest.mark.parametrize("silu", [False, True])
@examples(4)
@given(grid=grids, width=widths, narrow=st.sampled_from([8, 24, 48, 112, 136]), dtype=dtypes)
@example(grid=(3, 1, 131), width=72, narrow=40, dtype=torch.float32)
def test_projection(silu, grid, width, narrow, dtype):
    source, weight = normal(*grid, width, dtype=dtype), normal(narrow, width, dtype=dtype)
    factors, gates, grad = 4 * normal(4, width), normal(grid[0], width).sigmoid(), normal(*grid, narrow, dtype=dtype)
    x, w, scale, shift, gate = exact(source, weight, *factors[:2, None].expand(-1, grid[0], -1), gates)
    normed, by_pixel = x * scale[:, None, None] + shift[:, None, None], gate[:, None, None]
    wanted = (functional.silu(normed) * by_pixel if silu else functional.relu6(normed * by_pixel)) @ w.T
    for out, sums in with_each_tile(projection.project, source, factors, gates, weight, silu):
        assert_all_close([out, sums], [wanted, sums_and_squares(out)], dtype)

    grad_x, grad_w, *by_image = torch.autograd.grad(
        wanted, [x, w, shift, scale, gate], grad.double(), retain_graph=True
    )
    for found in with_each_tile(projection.project_backward, source, factors, gates, weight, silu, grad):
        assert_all_close(found, [grad_x, torch.stack(by_image, 1), grad_w], dtype)

    pooled = functional.silu(normed).mean((1, 2))
    slopes = torch.stack(torch.autograd.grad(pooled.sum(), [shift, scale]), 1)
    assert_all_close(projection.pool_silu(source, factors), [pooled, slopes], dtype)


@examples(5)
@given(
    rows=st.integers(1, 3),
    samples=st.integers(600, 3000),
    n_fft=st.sampled_from([400, 512, 1024]),
    bands=st.integers(8, 50),
    f_max=st.sampled_from([6000.0, 16000.0]),
)
def test_mel(rows, samples, n_fft, bands, f_max):
    settings = {"n_fft": n_fft, "hop": 160, "n_mels": bands, "f_max": f_max}
    frontend = fastbird.Frontend(fastbird.load_recipe(overrides={f"frontend.{k}": v for k, v in settings.items()}))
    waveforms = normal(rows, samples)
    found = FusedMel(frontend.to(DEVICE).mel)(waveforms)
    torch.testing.assert_close(found.double(), frontend.double().mel(waveforms.double()), rtol=1e-3, atol=1e-5)
