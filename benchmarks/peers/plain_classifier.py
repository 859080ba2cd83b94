"""The plain reference for accuracy: EfficientNet-B0 from ImageNet, BCE, no mixing, 200 steps of 32 crops."""

import ast
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import timm
import torch
from timm.utils import ModelEmaV3
from torch.nn import functional

from benchmarks.corpus import RATE, WINDOW
from benchmarks.peers import loaders
from benchmarks.peers.training import LogMel
from fastbird import host
from fastbird.models.scorer import Scorer

_STEPS, _BATCH_SIZE = 200, 32


class PlainScorer(Scorer):
    sample_rate, window_samples, identity = RATE, WINDOW, "plain"

    def __init__(self, network: torch.nn.Module, classes: list[str]) -> None:
        self.network, self.classes = torch.nn.Sequential(LogMel(), network).eval(), classes

    @torch.no_grad()
    def outputs(self, windows: np.ndarray) -> dict[str, np.ndarray]:
        parts = torch.from_numpy(windows).split(8)
        return {"probabilities": torch.cat([self.network(part) for part in parts]).sigmoid().numpy()}


def trained(audio: Path, metadata: Path) -> PlainScorer:
    torch.manual_seed(0)
    rows = pl.read_csv(metadata, infer_schema=False)
    classes = sorted(set(rows["primary_label"]))
    labels = [
        [primary, *ast.literal_eval(others)] for primary, others in rows["primary_label", "secondary_labels"].rows()
    ]
    targets = [np.isin(classes, listed).astype(np.float32) for listed in labels]
    crops = loaders.Crops([audio / name for name in rows["filename"]], targets, loaders.seeking)
    network = timm.create_model(
        "efficientnet_b0", pretrained=True, in_chans=1, num_classes=len(classes), drop_rate=0.3, drop_path_rate=0.2
    ).to(memory_format=torch.channels_last)
    mel, average = LogMel(), ModelEmaV3(network)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, fused=True)
    batches = loaders.from_files(crops, _BATCH_SIZE, host.cores(), torch.device("cpu"))
    for step, (waveforms, wanted) in enumerate(islice(batches, _STEPS)):
        functional.binary_cross_entropy_with_logits(network(mel(waveforms)), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.decay = min(0.999, (1 + step) / (10 + step))
        average.update(network)
    return PlainScorer(average.module, classes)
