"""Turning a trained network and its front end into a member of a model."""

import io
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fastbird.errors import FastbirdError
from fastbird.folders import StoredFile, write_bytes
from fastbird.inference.model import Spectrogram
from fastbird.inference.runtime import openvino
from fastbird.training.scorer import NetworkScorer


class _FromMelPower(nn.Module):
    def __init__(self, scorer: NetworkScorer) -> None:
        super().__init__()
        self.scale, self.network = scorer.frontend.scale, scorer.network

    def forward(self, power: Tensor) -> Tensor:  # [1, mels, frames] to [1, C]
        return self.network(self.scale(power)).logits.sigmoid()


def convert(scorer: NetworkScorer) -> "openvino.Model":
    example = scorer.frontend.mel(torch.randn(1, scorer.window_samples)).contiguous()
    try:
        with warnings.catch_warnings(action="ignore"):  # tracing warns of shapes, which are fixed here
            graph = openvino.convert_model(
                _FromMelPower(scorer).eval(), example_input=example, input=[example.shape]
            )
    except Exception as error:  # the converter's errors share no base class
        reason = str(error).strip().splitlines()[-1]
        raise FastbirdError(f"OpenVINO cannot convert this network: {reason}") from error
    graph.input().tensor.set_names({"mel_power"})
    graph.output().tensor.set_names({"probabilities"})
    return graph


def save_graph(graph: "openvino.Model", stem: Path) -> tuple[StoredFile, StoredFile]:
    xml = stem.with_suffix(".xml")
    try:
        openvino.save_model(graph, xml, compress_to_fp16=False)
    except RuntimeError as error:
        raise FastbirdError(f"Cannot write {xml}. Check that the disk has room.") from error
    return StoredFile.of(xml), StoredFile.of(stem.with_suffix(".bin"))


def save_spectrogram(scorer: NetworkScorer, path: Path) -> Spectrogram:
    mel, content = scorer.frontend.mel, io.BytesIO()
    np.savez_compressed(content, window=mel.spectrogram.window.numpy(), filters=mel.mel_scale.fb.T.numpy())
    write_bytes(path, content.getvalue())
    return Spectrogram(arrays=StoredFile.of(path), hop=mel.hop_length)
