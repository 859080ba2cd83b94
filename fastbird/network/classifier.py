"""A backbone and a head: spectrograms in, logits out."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fastbird.errors import FastbirdError
from fastbird.network.backbones import Backbone, CustomBackbone, build_backbone, timm_name
from fastbird.network.heads import Head, Output, build_head
from fastbird.network.padding import pad_widths, resized
from fastbird.network.probe import ProbeFeatures, ProbeSize
from fastbird.network.squeezeformer import Squeezeformer
from fastbird.recipe.networks import CUSTOM, EMBEDDER, SQUEEZEFORMER, NetworkSpec, SqueezeformerSpec
from fastbird.recipe.schema import Recipe


class Classifier(nn.Module):
    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.auxiliary = nn.ModuleDict()  # what loss terms learn; it is not saved with a finished run
        self.fused_backbone: Callable[[Tensor], Tensor] | None = None  # a faster way through the same weights
        self._true_shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}

    def forward(self, spectrograms: Tensor) -> Output:  # [B, mels, frames]
        features = (self.fused_backbone or self.backbone)(self.as_images(spectrograms))
        return self.head(self.backbone.grid(features), self.backbone.pool(features))

    @staticmethod
    def as_images(spectrograms: Tensor) -> Tensor:  # [B, 1, mels, frames], channels last
        return spectrograms.unsqueeze(-1).permute(0, 3, 1, 2)

    def tuned_for(self, device: torch.device) -> "Classifier":
        """Move to the device, channels last and with padded widths. The function stays the same."""
        pad_widths(self)
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def freeze(self, share: float) -> None:
        layers = [module for module in self.backbone.modules() if list(module.parameters(recurse=False))]
        for layer in layers[: round(share * len(layers))]:
            for weight in layer.parameters(recurse=False):
                weight.requires_grad_(False)

    @torch.no_grad()
    def start_from(self, source: "Classifier", its_classes: Sequence[str], classes: Sequence[str]) -> None:
        """Take another network's backbone, and as much of its head as fits. Classes carry over by name."""
        self.backbone.load_state_dict(source.backbone.state_dict())
        if type(source.head) is not type(self.head):
            return
        places = {name: at for at, name in enumerate(its_classes)}
        shared = [(at, places[name]) for at, name in enumerate(classes) if name in places]
        ours, theirs = torch.tensor(shared, dtype=torch.int64).reshape(-1, 2).T
        for (name, tensor), given in zip(
            self.head.state_dict().items(), source.head.state_dict().values(), strict=True
        ):
            axis = self.head.class_axes.get(name)
            if axis is None and tensor.shape == given.shape:
                tensor.copy_(given)
            elif axis is not None and tensor.select(axis, 0).shape == given.select(axis, 0).shape:
                tensor.index_copy_(axis, ours, given.index_select(axis, theirs))

    def unpadded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors named as this network's are, copied to the host in the form that is saved."""
        return {
            name: resized(tensor.detach(), self._true_shapes.get(name, tensor.shape))
            .cpu()
            .clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }


@torch.no_grad()
def copy_into(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Load saved tensors into live ones that may be padded."""
    for name, target in targets.items():
        target.copy_(resized(saved[name], target.shape))


def check_arch(spec: NetworkSpec, encoder: nn.Module | None) -> None:
    if spec.arch == CUSTOM and encoder is None:
        raise FastbirdError(
            "This network has an encoder from Python. Pass it again, as in fastbird.Run(path, encoder=MyEncoder())."
        )
    if spec.arch == SQUEEZEFORMER and spec.pretrained:
        raise FastbirdError("There are no ImageNet weights for squeezeformer. Add --no-pretrained.")
    if spec.arch not in (CUSTOM, EMBEDDER, SQUEEZEFORMER):
        timm_name(spec.arch)


def build_classifier(
    recipe: Recipe,
    classes: int,
    pretrained: bool = False,
    weights: Path | None = None,
    encoder: nn.Module | None = None,
    probe: ProbeSize | None = None,
) -> Classifier:
    spec = recipe.network
    frontend = recipe.frontend
    check_arch(spec, encoder)
    backbone: Backbone
    if spec.arch == CUSTOM and encoder is not None:
        frames = frontend.size[1] if frontend.size else recipe.window_frames
        backbone = CustomBackbone(encoder, frontend.height, frames)
    elif probe:
        backbone = ProbeFeatures(probe)
    elif spec.arch == SQUEEZEFORMER:
        backbone = Squeezeformer(spec.squeezeformer or SqueezeformerSpec(), frontend.height, spec.drop_path)
    else:
        backbone = build_backbone(spec, pretrained, weights)
    return Classifier(backbone, build_head(spec.head, backbone, classes))
