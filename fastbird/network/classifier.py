"""A backbone and a head: spectrograms in, logits out."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from fastbird.network.backbones import Backbone, build_backbone
from fastbird.network.heads import Output, build_head
from fastbird.network.padding import pad_widths, resized
from fastbird.recipe.schema import NetworkSpec


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self._true_shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}

    def forward(self, spectrograms: Tensor) -> Output:  # [B, mels, frames]
        features = self.backbone(spectrograms.unsqueeze(-1).permute(0, 3, 1, 2))  # channels last
        return self.head(self.backbone.grid(features), self.backbone.pool(features))

    def tuned_for(self, device: torch.device) -> "Classifier":
        """Move to the device, channels last and with padded widths. The function stays the same."""
        pad_widths(self)
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def unpadded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors named as this network's are, copied to the host in the form that is saved."""
        return {
            name: resized(tensor.detach(), self._true_shapes[name])
            .cpu()
            .clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }


@torch.no_grad()
def copy_into(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Load saved tensors into live ones that may be padded."""
    for name, target in targets.items():
        target.copy_(resized(saved[name], target.shape))


def build_classifier(
    spec: NetworkSpec, classes: int, pretrained: bool = False, weights: Path | None = None
) -> Classifier:
    backbone = build_backbone(spec, pretrained, weights)
    return Classifier(backbone, build_head(spec.head, backbone, classes))
