"""What the kernels' tests run under: guards around every buffer, and an interpreter that rounds as a GPU does."""

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_HAS_BF16 = DEVICE == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
HALF_PRECISIONS = [torch.bfloat16, torch.float16] if _HAS_BF16 else [torch.float16]
_GUARD = 256  # elements on each side


def relative_error(found, wanted):
    return ((found.double() - wanted.double()).norm() / wanted.double().norm().clamp(min=1e-30)).item()


def guard_buffers(monkeypatch):
    """A kernel's tensors lie between NaNs, which it must leave. The interpreter also checks each address."""
    from triton.runtime import interpreter

    kernel_class = triton.JITFunction if DEVICE == "cuda" else interpreter.InterpretedFunction
    usual_run, extents = kernel_class.run, []

    def guarded_run(kernel, *arguments, **options):
        arguments, guarded = list(arguments), []
        for place, tensor in enumerate(arguments):
            if isinstance(tensor, torch.Tensor):
                assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
                filler = torch.nan if tensor.is_floating_point() else -1
                whole = torch.full((tensor.numel() + 2 * _GUARD,), filler, dtype=tensor.dtype, device=tensor.device)
                arguments[place] = whole[_GUARD:-_GUARD].view(tensor.shape).copy_(tensor.detach())
                guarded.append((tensor, arguments[place], whole))
        extents[:] = [(inner.data_ptr(), inner.data_ptr() + inner.nbytes) for _, inner, _ in guarded]
        usual_run(kernel, *arguments, **options)
        for tensor, inner, whole in guarded:
            edges = torch.cat([whole[:_GUARD], whole[-_GUARD:]])
            assert (edges.isnan() | (edges == -1)).all()
            tensor.data.copy_(inner)

    def checked(access, mask_place):
        def checked_access(builder, pointers, *rest, **options):
            used = pointers.data[np.broadcast_to(rest[mask_place].data.astype(bool), pointers.data.shape)]
            assert not used.size or any(first <= used.min() and used.max() < end for first, end in extents)
            return access(builder, pointers, *rest, **options)

        return checked_access

    monkeypatch.setattr(kernel_class, "run", guarded_run)
    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))
    for name, owner in (("new_empty", torch.Tensor), ("empty_like", torch)):  # what is never written shows as NaN
        make = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, make=make, **k: _poisoned(make(*a, **k)))


def _poisoned(tensor):
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def imitate_half_precision(monkeypatch):
    """The interpreter truncates to bf16 and multiplies its bits as integers; a CPU's bmm cannot widen its result."""
    if DEVICE == "cuda":
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    usual_cast, usual_dot, usual_bmm = builder.cast_impl, builder.create_dot, torch.bmm

    def cast(self, source, to):
        if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(np.array(source.data)).bfloat16()
            return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return usual_cast(self, source, to)

    def dot(self, left, right, *rest):
        return usual_dot(self, cast(self, left, tl.float32), cast(self, right, tl.float32), *rest)

    def bmm(left, right, out_dtype=None):
        return usual_bmm(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype))

    monkeypatch.setattr(builder, "cast_impl", cast)
    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(torch, "bmm", bmm)
