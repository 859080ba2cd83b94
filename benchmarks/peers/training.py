"""The default recipe in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np
import timm
import torch
import torchaudio
from timm.data.mixup import cutmix_bbox_and_lam
from timm.optim import param_groups_weight_decay
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import default_collate, get_worker_info

from benchmarks.corpus import RATE, Corpus
from benchmarks.peers import loaders


class LogMel(nn.Module):
    def __init__(self, n_fft: int = 2048, hop: int = 512, n_mels: int = 128) -> None:
        super().__init__()
        self.mel = torchaudio.transforms.MelSpectrogram(RATE, n_fft, hop_length=hop, f_min=20, n_mels=n_mels)
        self.decibels = torchaudio.transforms.AmplitudeToDB(top_db=80)

    def forward(self, waveforms: Tensor) -> Tensor:  # [B, samples] to [B, 1, mels, frames]
        images = self.decibels(self.mel(waveforms[:, None]))
        deviation, mean = torch.std_mean(images, dim=(2, 3), keepdim=True)
        return (images - mean) / (deviation + 1e-6)


def mix_waveforms(x: Tensor, y: Tensor, double: bool) -> tuple[Tensor, Tensor]:
    if double:
        shift = np.random.randint(1, len(x))
        x, y = torch.cat([x, x.roll(shift, 0)], 1), (y + y.roll(shift, 0)).clamp(max=1)
    order = torch.randperm(len(x), device=x.device)
    a, b = torch.empty(2, len(x), 1, device=x.device).uniform_(0.3, 1)
    return a * x + b * x[order], ((2 * a).clamp(max=1) * y + (2 * b).clamp(max=1) * y[order]).clamp(max=1)


def mix_images(x: Tensor, y: Tensor, cut: bool) -> tuple[Tensor, Tensor]:
    order = torch.randperm(len(x), device=x.device)
    share = torch.from_numpy(np.random.beta(1.5, 1.5, (len(x), 1))).float().to(x.device, non_blocking=True)
    x, y = x[order].lerp(x, share[..., None, None]), y[order].lerp(y, share)
    if cut:
        (top, bottom, left, right), kept = cutmix_bbox_and_lam(x.shape, np.random.beta(1.5, 1.5))
        order = torch.randperm(len(x), device=x.device)
        x[..., top:bottom, left:right] = x[order, :, top:bottom, left:right]
        y = y[order].lerp(y, float(kept))
    return x, y


def _collate_to_images(classes: int, mel: LogMel, calls: count, rows: list) -> tuple[Tensor, Tensor]:
    x, labels = default_collate(rows)
    worker = get_worker_info()
    number = next(calls) * worker.num_workers + worker.id if worker else next(calls)
    x, y = mix_waveforms(x, functional.one_hot(labels, classes).float(), double=number % 2 == 0)
    return torch.cat([mel(row) for row in x.split(1)]), y


def plain_step(
    corpus: Corpus,
    arch: str,
    batch_size: int,
    workers: int,
    device: torch.device,
    notebook: bool = False,
    channels_last: bool = False,
    compile_mode: str | None = None,
) -> Callable[[], None]:
    """Every other step is twice as long. A `notebook` decodes whole files, and its workers make the mels."""
    torch.backends.cudnn.benchmark = True
    if notebook:
        collate = partial(_collate_to_images, corpus.classes, LogMel(), count())
        crops = loaders.Crops(corpus.oggs, corpus.labels, loaders.whole_file)
        batches = loaders.from_files(crops, batch_size, workers, device, collate)
    else:
        batches = loaders.tuned(corpus, batch_size, workers, device)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = timm.create_model(arch, in_chans=1, num_classes=corpus.classes, drop_rate=0.3, drop_path_rate=0.2)
    network, mel = network.to(device, memory_format=layout), LogMel().to(device)
    average = ModelEmaV3(network, decay=0.999)
    optimizer = torch.optim.AdamW(param_groups_weight_decay(network, 1e-2), 1e-3, fused=True)
    forward = torch.compile(network, dynamic=False, mode=compile_mode) if compile_mode else network
    numbers = count()

    def step() -> None:
        even = next(numbers) % 2 == 0
        x, y = (tensor.to(device, non_blocking=True) for tensor in next(batches))
        if not notebook:
            x, y = mix_waveforms(x, functional.one_hot(y, corpus.classes).float(), double=even)
            x = mel(x)
        x, y = mix_images(x, y, cut=even)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = functional.binary_cross_entropy_with_logits(forward(x.contiguous(memory_format=layout)), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update(network)

    return step
