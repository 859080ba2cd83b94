"""What flows through a training step."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_map_only

# The domains.
LABELLED = 0
UNLABELLED = 1


class Batch(NamedTuple):
    inputs: Tensor  # [B, samples] before the front end, [B, mels, frames] after it
    targets: Tensor  # [B, C], from 0 to 1
    weights: Tensor  # [B, C]; 0 where a class is unchecked
    domain: Tensor  # [B] int64; rows mix only within their domain
    mixable: Tensor  # [B] bool
    teacher: Tensor | None = None  # [B, C] logits for the mixed input
    embedding: Tensor | None = None  # [B, E] an outside teacher's, of the unmixed crop; 0 where it has none
    # These two are material for waveform transforms, and end at the front end.
    noise: Tensor | None = None  # [K, samples]
    soundscapes: "Batch | None" = None  # B rows with pseudo-labels
    views: tuple[Tensor, ...] | None = None  # the inputs through teachers' front ends, until the teachers have scored

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return tree_map_only(Tensor, change, self)

    def split(self, parts: int) -> list["Batch"]:
        """Equal parts that take the rows in turn, so that each holds every domain."""
        return [self.map(lambda rows: rows[part::parts].contiguous()) for part in range(parts)]  # noqa: B023


# A transform has no loop over rows and reads nothing back to the host.
Transform = Callable[[Batch], Batch]
