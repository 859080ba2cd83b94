"""Heads: from a backbone's features to logits. Their last step is in fp32, since bf16 logits tie."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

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
    SoundEventHeadSpec,
)

_FEATURE_LENGTH = 16
_ABSENT_LOGIT = -3.0


class Output(NamedTuple):
    logits: Tensor  # [B, C] float32
    embedding: Tensor  # [B, width]
    frames: Tensor | None = None  # [B, times, C] logits, from a sound-event head


class Head(nn.Module):
    """`forward` takes a backbone's grid and its pooled features."""

    class_axes: ClassVar[dict[str, int]] = {"linear.weight": 0, "linear.bias": 0}  # of tensors that go by class

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width  # of the embedding


class LinearHead(Head):
    def __init__(self, spec: LinearHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone.width)
        self.dropout, self.linear = nn.Dropout(spec.dropout), nn.Linear(backbone.width, classes)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            return Output(self.linear(self.dropout(pooled.float())), pooled)


class AttentionHead(Head):
    """Every cell of the feature map is a token, and each class attends to them with learnt queries."""

    class_axes: ClassVar = {"queries": 1, "per_class.weight": 0, "per_class.bias": 0}

    def __init__(self, spec: AttentionHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone.width)
        width = spec.heads * spec.head_size
        self.heads, self.attention_dropout = spec.heads, spec.attention_dropout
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
        self.dropout, self.linear = nn.Dropout(spec.dropout), nn.Linear(spec.width, classes)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            narrowed = self.bottleneck(pooled.float())
            return Output(self.linear(self.dropout(narrowed)), narrowed)


class SoundEventHead(Head):
    """Logits for each frame, pooled over time by each class's own attention."""

    class_axes: ClassVar = Head.class_axes | {"attention.weight": 0}

    def __init__(self, spec: SoundEventHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone.width)
        if not backbone.keeps_time:
            raise FastbirdError("The sound-event head needs frames, and this network gives tokens. Choose another.")
        self.dropout, self.linear = nn.Dropout(spec.dropout), nn.Linear(backbone.grid_width, classes)
        self.attention = nn.Linear(backbone.grid_width, classes, bias=False)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            features = self.dropout(grid.mean(dim=1).float())  # [B, times, width]
            frames = self.linear(features)
            return Output((self.attention(features).softmax(dim=1) * frames).sum(dim=1), pooled, frames)


class BandsHead(Head):
    """For few examples. Pooling over time alone keeps a call's pitch, and unit length keeps the logits in range."""

    def __init__(self, spec: BandsHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__(spec.bands * backbone.grid_width)
        self.bands = spec.bands
        self.dropout, self.linear = nn.Dropout(spec.dropout), nn.Linear(self.width, classes)
        nn.init.zeros_(self.linear.weight)
        nn.init.constant_(self.linear.bias, _ABSENT_LOGIT)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            by_band = functional.adaptive_avg_pool1d(grid.float().mean(dim=2).transpose(1, 2), self.bands)
            features = functional.normalize(by_band.flatten(1))
            return Output(self.linear(self.dropout(_FEATURE_LENGTH * features)), features)


_HEADS: dict[str, Callable[..., Head]] = {
    "linear": LinearHead,
    "attention": AttentionHead,
    "bottleneck": BottleneckHead,
    "sound-event": SoundEventHead,
    "bands": BandsHead,
}


def build_head(spec: HeadSpec, backbone: Backbone, classes: int) -> Head:
    return _HEADS[spec.kind](spec, backbone, classes)
