"""The bytes that the network's forward and backward pass move in a mean step of `sumix`, counted with no GPU.

    python -m benchmarks.traffic [--arch rexnet150]

Each kernel is taken to read or write each of its tensors once. That gives a floor for its time, and is no timing.
"""

import argparse
import weakref
from collections import Counter
from collections.abc import Callable
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.absent_card import absent_card, meta_backbone
from fastbird.network.backbones import Backbone
from fastbird.network.fused.networks import fused_pass

_ROWS, _BANDS = 336, 128
_FRAMES = (313, 626)  # concatmix doubles every other step


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.gigabytes, self.launches = Counter(), 0.0  # of a mean step
        self.live_bytes = self.peak_bytes = 0
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__.split(".")[0]
        if not (function.is_view or "empty" in name or name == "_unsafe_view"):
            self.count(name, result if name in ("new_zeros", "new_ones") else (args, result))
        for tensor in _tensors(result):
            self._hold(tensor.untyped_storage())
        return result

    def count(self, name: str, values: object) -> None:
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in _tensors(values))
        self.gigabytes[name] += moved / 1e9 / len(_FRAMES)
        self.launches += 1 / len(_FRAMES)

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._live:
            self._live.add(storage)
            self._add_live(storage.nbytes())
            weakref.finalize(storage, self._add_live, -storage.nbytes())

    def _add_live(self, size: int) -> None:
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _tensors(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def counted(forward: Callable[[Tensor], Tensor], backbone: Backbone) -> Counting:
    counting = Counting()

    def count_launch(kernel, *arguments, **options) -> None:
        counting.count(kernel.__name__, arguments)

    with absent_card(90), patch.object(triton.JITFunction, "run", count_launch):
        for frames in _FRAMES:
            images = torch.empty(_ROWS, 1, _BANDS, frames, dtype=torch.bfloat16, device="meta")
            with counting:
                forward(images).sum().backward()
            backbone.zero_grad()
    return counting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", default="rexnet150")
    arch = parser.parse_args().arch
    plain, backbone = meta_backbone(arch).bfloat16(), meta_backbone(arch)
    if not (fused := fused_pass(backbone)):
        parser.error(f"{arch} has no fused pass")
    fused.tail.bfloat16()
    for name, counting in (("plain", counted(plain, plain)), ("fused", counted(fused, backbone))):
        print(f"{name}, the most GB:", ", ".join(f"{op} {gb:.1f}" for op, gb in counting.gigabytes.most_common(10)))
        print(f"{name}, at most {counting.peak_bytes / 1e9:.1f} GB in use, in {counting.launches:.0f} launches")
        print(f"{name}: {counting.gigabytes.total():.1f} GB")


if __name__ == "__main__":
    main()
