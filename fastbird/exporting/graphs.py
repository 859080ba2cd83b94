"""Turning a trained network and its front end into a member of a model."""

import io
import warnings
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fastbird.errors import FastbirdError, last_line
from fastbird.files.folders import StoredFile, write_bytes
from fastbird.models.exported import Spectrogram
from fastbird.models.network_scorer import NetworkScorer, score_spectrograms
from fastbird.models.runtime import openvino
from fastbird.network.padding import pad_widths

_VECTOR_WIDTH = 16  # floats in an AVX-512 register


class _Member(nn.Module):
    def __init__(self, scorer: NetworkScorer, classes: Sequence[str], scale: nn.Module) -> None:
        super().__init__()
        self.scale = scale
        self.network = deepcopy(scorer.network)
        pad_widths(self.network, _VECTOR_WIDTH)
        for module in self.network.modules():
            if isinstance(module, nn.AvgPool2d | nn.MaxPool2d) and module.ceil_mode and not module.padding:
                module.register_forward_pre_hook(_fit_kernel)
        self.reads_frames = scorer.reads_frames
        self.order = torch.tensor([scorer.classes.index(name) for name in classes])

    def forward(self, power: Tensor) -> tuple[Tensor, ...]:  # from [1, mels, frames]
        outputs = score_spectrograms(self.network, self.scale(power))
        usual = outputs["probabilities"].index_select(1, self.order), outputs["embeddings"]
        return (*usual, outputs["frame_logits"].index_select(3, self.order)) if self.reads_frames else usual


def _fit_kernel(pool: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """A short window can shrink below a pool's kernel. Torch then pools what there is, and OpenVINO refuses."""
    assert isinstance(pool, nn.AvgPool2d | nn.MaxPool2d)
    height, width = np.minimum(pool.kernel_size, [int(size) for size in inputs[0].shape[-2:]]).tolist()
    pool.kernel_size = height, width


def convert(scorer: NetworkScorer, classes: Sequence[str]) -> "openvino.Model":
    """An OpenVINO graph from mel power to probabilities, in the order of `classes`, and the embedding."""
    example = scorer.frontend.mel(torch.randn(1, scorer.window_samples)).contiguous()
    return _traced(_Member(scorer, classes, scorer.frontend.scale), example, "mel_power")


def convert_probe(scorer: NetworkScorer, classes: Sequence[str], embedder: "openvino.Model") -> "openvino.Model":
    """The same from a waveform, with the embedder inside."""
    ops = openvino.opset13
    body = embedder.clone()
    (waveform,) = body.get_parameters()
    embedding = body.get_results()[0].input_value(0)
    is_audible = ops.greater(ops.reduce_max(ops.absolute(waveform), [1], True), np.float32(0))
    heard = ops.unsqueeze(ops.select(is_audible, embedding, np.float32(0)), [2])
    example = torch.randn(1, embedding.shape[1], 1)
    head = _traced(_Member(scorer, classes, nn.Identity()), example, "embedded")
    head.get_parameters()[0].output(0).replace(heard.output(0))
    graph = openvino.Model(head.get_results(), [waveform])
    graph.input().tensor.set_names({"waveform"})
    return graph


def _traced(module: nn.Module, example: Tensor, input_name: str) -> "openvino.Model":
    try:
        with warnings.catch_warnings(action="ignore"):  # tracing warns of shapes, which are fixed here
            graph = openvino.convert_model(module.eval(), example_input=example, input=[example.shape])
    except Exception as error:  # the converter's errors share no base class
        raise FastbirdError(f"OpenVINO cannot convert this network: {last_line(error)}") from error
    graph.input().tensor.set_names({input_name})
    for output, name in zip(graph.outputs, ("probabilities", "embedding", "frame_logits"), strict=False):
        output.tensor.set_names({name})
    return graph


def save_spectrogram(scorer: NetworkScorer, path: Path) -> Spectrogram:
    mel = scorer.frontend.mel
    content = io.BytesIO()
    np.savez_compressed(content, window=mel.spectrogram.window.numpy(), filters=mel.mel_scale.fb.T.numpy())
    write_bytes(path, content.getvalue())
    return Spectrogram(
        arrays=StoredFile.of(path),
        hop=mel.hop_length,
        sample_rate=scorer.sample_rate,
        window_samples=scorer.window_samples,
    )
