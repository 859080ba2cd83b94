"""An embedder: a user's file with a network from a waveform to an embedding, run by OpenVINO on all cores."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from fastbird.errors import FastbirdError, last_line, some
from fastbird.files.folders import file_sha256
from fastbird.models import birdnet_graph
from fastbird.models.embedder_record import EmbedderSource, StoredEmbedder
from fastbird.models.runtime import Streams, on_all_cores, openvino, read_graph, save_graph

SUFFIXES = (".tflite", ".onnx", ".xml")
_USUAL_SECONDS = 5.0


class Embedder:
    def __init__(
        self, graph: "openvino.Model", source: EmbedderSource, classifier: birdnet_graph.Dense | None = None
    ) -> None:
        """The `graph` takes [1, window_samples] to [1, width]."""
        self.graph = graph
        self.source = source
        self.classifier = classifier
        self.classes = len(classifier.bias) if classifier else 0
        self.width = graph.output().shape[1]

    @classmethod
    def open(cls, path: Path, sample_rate: int | None = None, seconds: float | None = None) -> "Embedder":
        """`seconds` is for a graph that takes any length."""
        graph = read_foreign(path)
        if birdnet_graph.is_birdnet(graph):
            if sample_rate not in (None, birdnet_graph.SAMPLE_RATE):
                raise FastbirdError(f"{path} is BirdNET, which takes 48000 Hz. Leave out --embedder-rate.")
            return birdnet_embedder(graph, path)
        if not sample_rate:
            raise FastbirdError(f"{path} does not say what sample rate it takes. Add --embedder-rate, in Hz.")
        samples = _fixed_length(graph, path) or round((seconds or _USUAL_SECONDS) * sample_rate)
        return cls(_to_embedding(graph, samples, path), _source(path, sample_rate, samples))

    @classmethod
    def load(cls, folder: Path, stored: StoredEmbedder) -> Self:
        return cls(read_graph(stored.graph.read(folder), stored.weights.read(folder)), stored.source)

    def save(self, folder: Path) -> StoredEmbedder:
        graph, weights = save_graph(self.graph, folder / "embedder")
        return StoredEmbedder(source=self.source, width=self.width, classes=self.classes, graph=graph, weights=weights)

    def __call__(self, windows: np.ndarray, sample_rate: int) -> np.ndarray:
        """[B, samples] at any rate to [B, width]."""
        infer = self._streams.infer

        def embed(window: np.ndarray) -> np.ndarray:
            return infer(self.source.input_for(window, sample_rate))[0][0]

        return np.stack(on_all_cores(embed, windows))

    @cached_property
    def _streams(self) -> Streams:
        return Streams(self.graph)


def read_foreign(path: Path) -> "openvino.Model":
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        raise FastbirdError(f"{path} is not a file that ends in {', '.join(SUFFIXES)}.")
    try:
        if path.suffix.lower() != ".tflite":
            return openvino.Core().read_model(path)
        frontend = openvino.frontend.FrontEndManager().load_by_framework("tflite")
        return frontend.convert_partially(frontend.load(str(path)))  # which keeps what it has no operation for
    except Exception as error:  # the front ends' errors share no base class
        raise FastbirdError(f"OpenVINO cannot read {path}: {last_line(error)}") from error


def birdnet_embedder(graph: "openvino.Model", path: Path) -> Embedder:
    samples = _fixed_length(graph, path) or 0
    try:
        graph.reshape([1, samples])
        embedder, dense = birdnet_graph.split(graph)
    except (LookupError, RuntimeError) as error:
        raise FastbirdError(f"{path} is not laid out as BirdNET v2.4's FP32 model is. Give that file.") from error
    return Embedder(embedder, _source(path, birdnet_graph.SAMPLE_RATE, samples, birdnet_graph.LICENCE), dense)


def _fixed_length(graph: "openvino.Model", path: Path) -> int | None:
    shapes = [each.partial_shape for each in graph.inputs]
    if len(shapes) != 1 or shapes[0].rank.is_dynamic or not 1 <= len(shapes[0]) <= 3 or not _is_mono(shapes[0]):
        raise FastbirdError(f"{path} takes {some(shapes)}. An embedder takes one waveform, as [batch, samples].")
    length = list(shapes[0])[-1]
    return length.get_length() if length.is_static else None


def _is_mono(shape: "openvino.PartialShape") -> bool:
    return all(size.compatible(openvino.Dimension(1)) for size in list(shape)[1:-1])


def _to_embedding(graph: "openvino.Model", samples: int, path: Path) -> "openvino.Model":
    """With the input [1, samples], and its output named `embedding`, or else its only one, as [1, width]."""
    named = [output for output in graph.outputs if {"embedding", "embeddings"} & set(output.names)] or graph.outputs
    if len(named) > 1:
        raise FastbirdError(f"{path} has several outputs, and none is named embedding. Keep or name one.")
    ops = openvino.opset13
    shape = [*[1] * (len(graph.input().partial_shape) - 1), samples]
    try:
        waveform = ops.parameter([1, samples], np.float32)
        typed = ops.convert(ops.reshape(waveform, shape, False), graph.input().element_type)
        graph.get_parameters()[0].output(0).replace(typed.output(0))
        output = named[0].get_node().input_value(0)
        embedder = openvino.Model([ops.convert(output, np.float32)], [waveform])
        embedder.validate_nodes_and_infer_types()
        (trial,) = Streams(embedder).infer(np.zeros((1, samples), np.float32))
    except RuntimeError as error:
        raise FastbirdError(f"OpenVINO cannot run {path} on {samples} samples: {last_line(error)}") from error
    if trial.squeeze().ndim != 1:
        raise FastbirdError(f"{path} gives {list(trial.shape)} for a window. An embedder gives one vector.")
    return openvino.Model([ops.reshape(ops.convert(output, np.float32), [1, trial.size], False)], [waveform])


def _source(path: Path, sample_rate: int, samples: int, licence: str | None = None) -> EmbedderSource:
    checksum = file_sha256(path)
    # Weights that are kept beside the graph: OpenVINO's, or ONNX's external data.
    for weights in (path.with_suffix(".bin"), Path(f"{path}.data"), Path(f"{path}_data")):
        if weights.is_file():
            checksum = hashlib.sha256((checksum + file_sha256(weights)).encode()).hexdigest()
    return EmbedderSource(
        name=path.name, sha256=checksum, sample_rate=sample_rate, window_samples=samples, licence=licence
    )
