"""Running the fused pass with no GPU and no data, to count or compile what it would launch."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import fastbird
from fastbird.network.backbones import Backbone
from fastbird.network.classifier import build_classifier


@contextmanager
def absent_card(capability: int) -> Iterator[None]:
    driver = SimpleNamespace(  # as much of it as compiling needs
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    # Autocast does not know meta tensors, so give them in half precision.
    with (
        patch.object(torch, "is_autocast_enabled", lambda *_: False),
        patch.object(torch, "autocast", lambda *_, **__: torch.enable_grad()),
    ):
        yield


def meta_backbone(arch: str) -> Backbone:
    network = build_classifier(fastbird.load_recipe(overrides={"network.arch": arch}), classes=2)
    return network.tuned_for(torch.device("meta")).backbone
