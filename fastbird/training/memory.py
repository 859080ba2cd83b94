"""Choosing the micro-batch from the memory at hand."""

import gc
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastbird import host
from fastbird.errors import FastbirdError
from fastbird.training.world import World

MIN_ROWS = 8  # batch norm sees one micro-batch
_CPU_ACTIVATION_BYTES = 7e9  # beyond this a larger micro-batch gains nothing on a CPU
_BACKWARD_HEADROOM = 1.15
# Eager mode keeps the outputs of convolution, batch norm and activation. Other passes keep this share of that.
KEPT_SHARE = {"plain": 1.0, "compiled": 2 / 3, "fused": 0.4}


def saved_bytes_per_row(network: nn.Module, spectrogram: Tensor) -> int:
    """What the backward pass keeps for one fp32 input [1, mels, frames], counted on a forward pass."""
    sizes: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        network.eval()(spectrogram)
    network.train()
    for weight in network.parameters():
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@dataclass(frozen=True)
class Estimate:
    row_bytes: int  # that the plain pass keeps in fp32
    fixed_bytes: int
    world: World

    def rows(self, network_pass: str) -> int:
        """How many rows of this kind of pass fit on every rank."""
        if self.world.device.type == "cuda":
            release()  # what an earlier run left would count as used
            budget = 0.9 * torch.cuda.mem_get_info(self.world.device)[0] - self.fixed_bytes
            row_bytes = self.row_bytes / 2 * KEPT_SHARE[network_pass]
        else:
            budget = min(host.available_bytes() / self.world.size / 2 - self.fixed_bytes, _CPU_ACTIVATION_BYTES)
            row_bytes = self.row_bytes
        return min(self.world.gathered(int(budget / (row_bytes * _BACKWARD_HEADROOM))))

    def sizes(self, batch_size: int, network_pass: str) -> list[int]:
        """The micro-batches to try, largest first."""
        return sizes_that_fit(batch_size, self.rows(network_pass))


def micro_batch_sizes(batch_size: int) -> list[int]:
    """The sizes that split a batch equally, largest first."""
    return [rows for rows in range(batch_size, min(batch_size, MIN_ROWS) - 1, -1) if batch_size % rows == 0]


def sizes_that_fit(batch_size: int, rows: int) -> list[int]:
    """The micro-batches of at most `rows`, largest first. The smallest is always tried, since `rows` is a guess."""
    sizes = [size for size in micro_batch_sizes(batch_size) if size <= max(rows, 2 * MIN_ROWS - 1)]
    if not sizes:
        raise FastbirdError(
            f"About {rows} rows fit in memory, and a batch of {batch_size} has no equal parts that small. "
            f"Use a --batch-size that is a multiple of {MIN_ROWS}."
        )
    return [size for size in sizes if size <= rows] or sizes[-1:]
