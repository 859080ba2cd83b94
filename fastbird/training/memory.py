"""Choosing the micro-batch from the memory at hand."""

import gc

import torch
from torch import Tensor, nn

from fastbird import host
from fastbird.errors import FastbirdError
from fastbird.training.world import World

MIN_ROWS = 8  # batch norm sees one micro-batch
_CPU_ACTIVATION_BYTES = 7e9  # beyond this a larger micro-batch gains nothing on a CPU
_BACKWARD_HEADROOM = 1.15
# Eager mode keeps the outputs of convolution, batch norm and activation; a compiled graph, two of them.
_COMPILED_SHARE = 2 / 3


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


def rows_that_fit(row_bytes: int, fixed_bytes: int, world: World, compiled: bool) -> int:
    if world.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()  # what an earlier run left would count as used
        budget = 0.9 * torch.cuda.mem_get_info(world.device)[0] - fixed_bytes
        return int(budget / (row_bytes / 2 * _BACKWARD_HEADROOM * (_COMPILED_SHARE if compiled else 1)))
    budget = min(host.available_bytes() / world.size / 2 - fixed_bytes, _CPU_ACTIVATION_BYTES)
    return int(budget / (row_bytes * _BACKWARD_HEADROOM))


def micro_batch_sizes(batch_size: int) -> list[int]:
    """The sizes that split a batch equally, largest first."""
    return [rows for rows in range(batch_size, min(batch_size, MIN_ROWS) - 1, -1) if batch_size % rows == 0]


def sizes_that_fit(batch_size: int, rows: int) -> list[int]:
    """An estimate never rules out the smallest micro-batches: those are tried."""
    sizes = [size for size in micro_batch_sizes(batch_size) if size <= max(rows, 2 * MIN_ROWS - 1)]
    if not sizes:
        raise FastbirdError(
            f"About {rows} rows fit in memory, and a batch of {batch_size} has no equal parts that small. "
            f"Use a --batch-size that is a multiple of {MIN_ROWS}."
        )
    return [size for size in sizes if size <= rows] or sizes[-1:]
