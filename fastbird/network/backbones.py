"""Image backbones, taking one channel, with their ImageNet weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from fastbird.errors import FastbirdError, did_you_mean
from fastbird.recipe.networks import NetworkSpec

log = logging.getLogger(__name__)
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # it would describe this machine with each download

_TIMM_ALIASES = {"rexnet150": "rexnet_150"}


class Backbone(nn.Module):
    """`forward` takes [B, 1, mels, frames] to features, which `pool` and `grid` put into standard forms."""

    width: int
    grid_width: int
    keeps_time = True  # whether the grid's third axis is time

    def grid(self, features: Tensor) -> Tensor:  # [B, frequencies, times, grid_width]
        return features.permute(0, 2, 3, 1)

    def pool(self, features: Tensor) -> Tensor:  # [B, width]
        return features.mean(dim=(2, 3))


class TimmBackbone(Backbone):
    def __init__(self, name: str, drop_path: float, pretrained: bool, weights: Path | None) -> None:
        super().__init__()
        # The head has the recipe's dropout. Some of timm's networks would add their own.
        options: dict[str, Any] = {
            "in_chans": 1,
            "num_classes": 0,
            "drop_rate": 0.0,
            "pretrained": pretrained and not weights,
        }
        try:
            self.model = timm.create_model(name, drop_path_rate=drop_path, **options)
        except TypeError:
            self.model = timm.create_model(name, **options)
            if drop_path:
                log.warning("%s has no drop path; network.drop_path is ignored", name)
        self.width = getattr(self.model, "head_hidden_size", None) or self.model.num_features
        self.grid_width = self.model.num_features
        self.keeps_time = not hasattr(self.model, "num_prefix_tokens")
        config = self.model.pretrained_cfg
        if weights:
            _load_for_one_channel(self.model, weights, config["first_conv"])
        self._fixed_size = tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None

    def forward(self, images: Tensor) -> Tensor:
        if self._fixed_size:  # as most transformers need
            images = functional.interpolate(images, self._fixed_size, mode="bilinear")
        return self.model.forward_features(images)

    def grid(self, features: Tensor) -> Tensor:
        if features.ndim == 3:  # a transformer's tokens
            return features[:, None]
        return features if getattr(self.model, "output_fmt", None) == "NHWC" else super().grid(features)

    def pool(self, features: Tensor) -> Tensor:
        return self.model.forward_head(features, pre_logits=True)


class TorchvisionEfficientNetB2(Backbone):
    def __init__(self, drop_path: float, pretrained: bool, weights: Path | None) -> None:
        super().__init__()
        published = "IMAGENET1K_V1" if pretrained and not weights else None
        model = torchvision.models.efficientnet_b2(weights=published, stochastic_depth_prob=drop_path)
        if weights:
            model.load_state_dict(timm.models.load_state_dict(str(weights)))
        stem = model.features[0][0]
        stem.in_channels = 1
        stem.weight = nn.Parameter(timm.models.adapt_input_conv(1, stem.weight.detach()))
        self.features = model.features
        self.width = model.classifier[-1].in_features
        self.grid_width = self.width

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images)


class CustomBackbone(Backbone):
    """A copy of a user's encoder, from [B, 1, mels, frames] to [B, width, frequencies, times]."""

    def __init__(self, encoder: nn.Module, bands: int, frames: int) -> None:
        super().__init__()
        self.encoder = deepcopy(encoder).cpu()
        with torch.no_grad():
            features = self.encoder.eval()(torch.zeros(2, 1, bands, frames))
        if features.ndim != 4:
            raise FastbirdError(f"An encoder must return [B, width, frequencies, times], not {list(features.shape)}.")
        self.width = self.grid_width = features.shape[1]
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images)


def _load_for_one_channel(model: nn.Module, weights: Path, stems: str | tuple[str, ...]) -> None:
    """Every tensor must be in the file. timm's own loader would leave missing ones random."""
    state = timm.models.load_state_dict(str(weights))
    for stem in [stems] if isinstance(stems, str) else stems:
        state[f"{stem}.weight"] = timm.models.adapt_input_conv(1, state[f"{stem}.weight"])
    if missing := model.load_state_dict(state, strict=False).missing_keys:
        raise KeyError(missing[0])


def timm_name(arch: str) -> str | None:
    """timm's name for `arch`, or None where it means torchvision's network."""
    if arch == "efficientnet_b2":
        return None
    name = arch.removeprefix("timm/")
    name = _TIMM_ALIASES.get(name, name)
    # A source prefix would let a stranger's run name a repository or a folder to load.
    if ":" in name or "/" in name or not timm.is_model(name):
        raise FastbirdError(f"There is no network named {arch}.{did_you_mean(name, timm.list_models())}")
    if "." in name and name not in timm.list_pretrained():
        raise FastbirdError(f"timm has no weights named {name}.{did_you_mean(name, timm.list_pretrained())}")
    return name


def build_backbone(spec: NetworkSpec, pretrained: bool, weights: Path | None = None) -> Backbone:
    name = timm_name(spec.arch)
    with _explaining_weights(spec.arch, pretrained, weights):
        if name is None:
            return TorchvisionEfficientNetB2(spec.drop_path, pretrained, weights)
        return TimmBackbone(name, spec.drop_path, pretrained, weights)


@contextmanager
def _explaining_weights(arch: str, pretrained: bool, weights: Path | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # hubs, HTTP clients and file formats share no base class
        if weights:
            raise FastbirdError(f"{weights} does not hold weights for {arch} ({type(error).__name__}).") from error
        if pretrained:
            raise FastbirdError(
                f"Cannot get ImageNet weights for {arch} ({type(error).__name__}). Give a local copy with "
                "--weights FILE, or start from random weights with --no-pretrained."
            ) from error
        raise
