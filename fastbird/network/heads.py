"""Heads: from a backbone's features to logits. Their last step is in fp32, since bf16 logits tie."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbird.errors import FastbirdError
from fastbird.network.backbones import Backbone
from fastbird.recipe.networks import (
    AttentionHeadSpec,
    BandsHeadSpec,
    BottleneckHeadSpec,
    HeadSpec,
    LinearHeadSpec,
    ProbeHeadSpec,
    SoundEventHeadSpec,
)
from fastbird.recipe.spec import Spec

_FEATURE_LENGTH = 16
_ABSENT_LOGIT = -3.0


class Output(NamedTuple):
    logits: Tensor  # [B, C] float32
    embedding: Tensor  # [B, width]
    frames: Tensor | None = None  # [B, times, C] logits, from a sound-event head
    attention: Tensor | None = None  # [B, times, C] logits, by which it pools them


class Head(nn.Module):
    """Made from its spec, the backbone and the number of classes.

    `forward` takes the backbone's grid [B, frequencies, times, grid_width] and its pooled features [B, width].
    """

    class_axes: dict[str, int]  # of the tensors that go by class; `build_head` finds them

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width  # of the embedding


class LinearHead(Head):
    def __init__(self, spec: LinearHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone.width)
        self.dropout = nn.Dropout(spec.dropout)
        self.linear = nn.Linear(backbone.width, classes)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            return Output(self.linear(self.dropout(pooled.float())), pooled)


class AttentionHead(Head):
    """Every cell of the feature map is a token, and each class attends to them with learnt queries."""

    def __init__(self, spec: AttentionHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone.width)
        width = spec.heads * spec.head_size
        self.heads = spec.heads
        self.attention_dropout = spec.attention_dropout
        self.keys_and_values = nn.Linear(backbone.grid_width, 2 * width)
        self.queries = nn.Parameter(torch.randn(spec.heads, classes, spec.head_size))
        self.dropout = nn.Dropout(spec.dropout)
        self.per_class = nn.Linear(width, classes)  # each row meets only its own class's vector

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        projected = self.keys_and_values(grid.flatten(1, 2)).unflatten(-1, (2, self.heads, -1))
        keys, values = projected.permute(2, 0, 3, 1, 4)  # [B, heads, tokens, head_size] each
        queries = self.queries.to(keys.dtype).expand(len(grid), -1, -1, -1)
        dropout = self.attention_dropout if self.training else 0.0
        attended = functional.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
        vectors = self.dropout(attended.transpose(1, 2).flatten(2)).float()  # [B, C, width]
        return Output((vectors * self.per_class.weight).sum(-1) + self.per_class.bias, pooled)


class BottleneckHead(Head):
    def __init__(self, spec: BottleneckHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(spec.width)
        self.bottleneck = nn.Sequential(nn.Linear(backbone.width, spec.width), nn.BatchNorm1d(spec.width), nn.ReLU())
        self.dropout = nn.Dropout(spec.dropout)
        self.linear = nn.Linear(spec.width, classes)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            narrowed = self.bottleneck(pooled.float())
            return Output(self.linear(self.dropout(narrowed)), narrowed)


class SoundEventHead(Head):
    """Logits for each frame, pooled over time by each class's own attention."""

    def __init__(self, spec: SoundEventHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone.width)
        if not backbone.keeps_time:
            raise FastbirdError("The sound-event head needs frames, and this network gives tokens. Choose another.")
        self.dropout = nn.Dropout(spec.dropout)
        self.linear = nn.Linear(backbone.grid_width, classes)
        self.attention = nn.Linear(backbone.grid_width, classes, bias=False)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            features = self.dropout(grid.mean(dim=1).float())  # [B, times, width]
            frames = self.linear(features)
            attention = self.attention(features)
            return Output((attention.softmax(dim=1) * frames).sum(dim=1), pooled, frames, attention)


class BandsHead(Head):
    """A head for few examples. Pooling over time alone keeps a call's pitch; unit length bounds the logits."""

    def __init__(self, spec: BandsHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(spec.bands * backbone.grid_width)
        self.bands = spec.bands
        self.dropout = nn.Dropout(spec.dropout)
        self.linear = nn.Linear(self.width, classes)
        nn.init.zeros_(self.linear.weight)
        nn.init.constant_(self.linear.bias, _ABSENT_LOGIT)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            by_band = functional.adaptive_avg_pool1d(grid.float().mean(dim=2).transpose(1, 2), self.bands)
            features = functional.normalize(by_band.flatten(1))
            return Output(self.linear(self.dropout(_FEATURE_LENGTH * features)), features)


class ProbeHead(Head):
    """One layer on a probe's features. Of several windows, the highest logit counts."""

    def __init__(self, spec: ProbeHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone.grid_width)
        self.linear = nn.Linear(self.width, classes)
        self.reset()

    def reset(self) -> None:
        nn.init.zeros_(self.linear.weight)
        nn.init.constant_(self.linear.bias, _ABSENT_LOGIT)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            return Output(self.linear(grid.flatten(1, 2).float()).amax(dim=1), pooled)


HEADS: dict[type[Spec], Callable[..., Head]] = {
    LinearHeadSpec: LinearHead,
    AttentionHeadSpec: AttentionHead,
    BottleneckHeadSpec: BottleneckHead,
    SoundEventHeadSpec: SoundEventHead,
    BandsHeadSpec: BandsHead,
    ProbeHeadSpec: ProbeHead,
}


def build_head(spec: HeadSpec, backbone: Backbone, classes: int) -> Head:
    build = HEADS[type(spec)]
    head = build(spec, backbone, classes)
    with torch.device("meta"):
        with_one_more = build(spec, backbone, classes + 1).state_dict()
    head.class_axes = {
        name: axis
        for name, tensor in head.state_dict().items()
        for axis in range(tensor.ndim)
        if tensor.shape[axis] != with_one_more[name].shape[axis]
    }
    return head
