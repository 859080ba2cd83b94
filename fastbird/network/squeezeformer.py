"""A Squeezeformer over mel frames, with rotary positions and one halving of time."""

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn import functional

from fastbird.network.backbones import Backbone
from fastbird.recipe.networks import SqueezeformerSpec

_ROTARY_BASE = 10_000
_EXPANSION = 4


def rotated(vectors: Tensor) -> Tensor:
    """[..., frames, size]: each pair of halves turns by an angle that grows with the frame's place."""
    frames = vectors.shape[-2]
    half = vectors.shape[-1] // 2
    speeds = _ROTARY_BASE ** -(torch.arange(half, device=vectors.device) / half)
    angles = torch.arange(frames, device=vectors.device)[:, None] * speeds
    cos = angles.cos().to(vectors.dtype)
    sin = angles.sin().to(vectors.dtype)
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.into = nn.Linear(width, 3 * heads * head_size)
        self.out = nn.Linear(heads * head_size, width)

    def forward(self, x: Tensor) -> Tensor:  # [B, frames, width], as in all that follow
        queries, keys, values = self.into(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(rotated(queries), rotated(keys), values)
        return self.out(attended.transpose(1, 2).flatten(2))


class Depthwise(nn.Module):
    """A convolution over time, then batch norm and Swish. As an image of one row, it needs no transposing."""

    def __init__(self, width: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, (1, kernel), (1, stride), (0, kernel // 2), groups=width, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        image = self.norm(self.convolution(x[:, None].permute(0, 3, 1, 2)))
        return functional.silu(image).permute(0, 2, 3, 1)[:, 0]


class Residual(nn.Module):
    """A learnt scale and bias before the branch, and layer norm after the sum."""

    def __init__(self, branch: nn.Module, width: int, share: float, drop_path: float) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.branch = branch
        self.share = share
        self.drop_path = DropPath(drop_path)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.share * self.drop_path(self.branch(x * self.scale + self.bias)))


def _block(width: int, heads: int, head_size: int, kernel: int, drop_path: float) -> nn.Module:
    def feed_forward() -> nn.Module:
        return nn.Sequential(nn.Linear(width, _EXPANSION * width), nn.SiLU(), nn.Linear(_EXPANSION * width, width))

    convolution = nn.Sequential(
        nn.Linear(width, 2 * width), nn.SiLU(), Depthwise(2 * width, kernel), nn.Linear(2 * width, width)
    )
    branches = (
        (Attention(width, heads, head_size), 0.5),
        (feed_forward(), 0.25),
        (convolution, 0.5),
        (feed_forward(), 0.25),
    )
    return nn.Sequential(*(Residual(branch, width, share, drop_path) for branch, share in branches))


class Squeezeformer(Backbone):
    def __init__(self, spec: SqueezeformerSpec, bands: int, drop_path: float) -> None:
        super().__init__()
        width = self.width = self.grid_width = spec.width
        self.embed = nn.Sequential(nn.Linear(2 * bands + 1, width), nn.LayerNorm(width))
        self.fine, self.coarse = (
            nn.Sequential(*(_block(width, heads, spec.head_size, kernel, drop_path) for _ in range(blocks)))
            for blocks, heads, kernel in zip(
                (spec.reduce_after, spec.blocks - spec.reduce_after), spec.heads, spec.kernels, strict=True
            )
        )
        self.halve = nn.Sequential(Depthwise(width, 5, stride=2), nn.Linear(width, width))

    def forward(self, images: Tensor) -> Tensor:
        features = self.coarse(self.halve(self.fine(self.embed(side_by_side(images[:, 0].transpose(1, 2))))))
        return features[:, None].permute(0, 3, 1, 2)


def side_by_side(raw: Tensor) -> Tensor:
    """[B, frames, bands] to [B, frames, 2 * bands + 1]: as they are, standardised band by band, and the position."""
    centred = raw - raw.mean(dim=1, keepdim=True)
    standard = centred * (centred.square().mean(dim=1, keepdim=True) + 1e-4).rsqrt()
    position = torch.arange(raw.shape[1], device=raw.device) / raw.shape[1]
    return torch.cat([raw, standard, position[:, None].expand(raw.shape[0], -1, 1)], dim=-1)
