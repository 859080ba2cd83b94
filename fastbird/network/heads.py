"""Heads: from a backbone's features to logits. Their last step is in fp32, since bf16 logits tie."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbird.network.backbones import Backbone
from fastbird.recipe.schema import AttentionHeadSpec, HeadSpec, LinearHeadSpec


class Output(NamedTuple):
    logits: Tensor  # [B, C] float32
    embedding: Tensor  # [B, width]


class LinearHead(nn.Module):
    def __init__(self, spec: LinearHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.dropout, self.linear = nn.Dropout(spec.dropout), nn.Linear(backbone.width, classes)

    def forward(self, grid: Tensor, pooled: Tensor) -> Output:
        with torch.autocast(pooled.device.type, enabled=False):
            return Output(self.linear(self.dropout(pooled.float())), pooled)


class AttentionHead(nn.Module):
    """Every cell of the feature map is a token, and each class attends to them with learnt queries."""

    def __init__(self, spec: AttentionHeadSpec, backbone: Backbone, classes: int) -> None:
        super().__init__()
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


_HEADS: dict[str, type[nn.Module]] = {"linear": LinearHead, "attention": AttentionHead}


def build_head(spec: HeadSpec, backbone: Backbone, classes: int) -> nn.Module:
    return _HEADS[spec.kind](spec, backbone, classes)
