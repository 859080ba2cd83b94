"""An embedder: a user's file with a network from a waveform to an embedding, run by OpenVINO on all cores."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from fastbird.errors import FastbirdError, last_line, some
from fastbird.files.folders import file_sha256
from fastbird.files.learnt import LEARNT
from fastbird.models import birdnet_graph
from fastbird.models.embedder_record import EmbedderSource, StoredEmbedder
from fastbird.models.runtime import Streams, on_all_cores, openvino, read_graph, save_graph
from fastbird.models.scorer import ROW_SECONDS

SUFFIXES = (".tflite", ".onnx", ".xml")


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
    def open(cls, path: Path, sample_rate: int | None = None, seconds: float = ROW_SECONDS) -> "Embedder":
        """`seconds` is for a graph that takes any length."""
        if path.with_name(LEARNT).exists():  # which says what its source and its licence are, as the graph does not
            raise FastbirdError(f"{path} is part of a run or a model. Give the file that its manifest names.")
        graph = read_foreign(path)
        if birdnet_graph.is_birdnet(graph):
            if sample_rate not in (None, birdnet_graph.SAMPLE_RATE):
                raise FastbirdError(f"{path} is BirdNET, which takes 48000 Hz. Leave out --embedder-rate.")
            return birdnet_embedder(graph, path)
        if not sample_rate:
            raise FastbirdError(f"{path} does not say what sample rate it takes. Add --embedder-rate, in Hz.")
        samples = _fixed_length(graph, path) or round(seconds * sample_rate)
        source = EmbedderSource(
            name=path.name, sha256=_checksum(path, graph), sample_rate=sample_rate, window_samples=samples, licence=None
        )
        return cls(_to_embedding(graph, samples, path), source)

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
    source = EmbedderSource(
        name=path.name,
        sha256=file_sha256(path),
        sample_rate=birdnet_graph.SAMPLE_RATE,
        window_samples=samples,
        licence=birdnet_graph.LICENCE,
    )
    return Embedder(embedder, source, dense)


def _fixed_length(graph: "openvino.Model", path: Path) -> int | None:
    length = graph.input().partial_shape[_time_axis(graph, path)]
    return length.get_length() if length.is_static else None


def _time_axis(graph: "openvino.Model", path: Path) -> int:
    """Of the axes after the batch's, the one that is not a single channel."""
    shapes = [each.partial_shape for each in graph.inputs]
    sizes = list(shapes[0]) if len(shapes) == 1 and shapes[0].rank.is_static else []
    axes = [axis for axis, size in enumerate(sizes) if (axis or len(sizes) == 1) and size != openvino.Dimension(1)]
    if not axes or len(sizes) > 3 or any(sizes[axis].is_static for axis in axes[:-1]):
        raise FastbirdError(f"{path} takes {some(shapes)}. An embedder takes one waveform, as [batch, samples].")
    if not graph.input().element_type.is_real():
        raise FastbirdError(f"{path} takes whole numbers. An embedder takes samples from -1 to 1; export it so.")
    return axes[-1]


def _to_embedding(graph: "openvino.Model", samples: int, path: Path) -> "openvino.Model":
    """With the input [1, samples], and its output named `embedding`, or else its only vector, as [1, width]."""
    named = [output for output in graph.outputs if {"embedding", "embeddings"} & set(output.names)] or graph.outputs
    ops = openvino.opset13
    shape = [1] * len(graph.input().partial_shape)
    shape[_time_axis(graph, path)] = samples
    try:
        waveform = ops.parameter([1, samples], np.float32)
        typed = ops.convert(ops.reshape(waveform, shape, False), graph.input().element_type)
        graph.get_parameters()[0].output(0).replace(typed.output(0))
        outputs = [ops.convert(output.get_node().input_value(0), np.float32) for output in named]
        embedder = openvino.Model(outputs, [waveform])
        embedder.validate_nodes_and_infer_types()
        trials = Streams(embedder).infer(np.zeros((1, samples), np.float32))
    except RuntimeError as error:
        raise FastbirdError(f"OpenVINO cannot run {path} on {samples} samples: {last_line(error)}") from error
    vectors = [(output, trial.size) for output, trial in zip(outputs, trials, strict=True) if trial.squeeze().ndim == 1]
    if not vectors:
        raise FastbirdError(
            f"{path} gives {some([list(trial.shape) for trial in trials])} for a window. An embedder gives one vector: "
            "export it with a batch of 1 or of any size, and with the mean over its frames."
        )
    if len(vectors) > 1:
        raise FastbirdError(f"{path} has several outputs, and none is named embedding. Keep or name one.")
    ((output, width),) = vectors
    return openvino.Model([ops.reshape(output, [1, width], False)], [waveform])


def _checksum(path: Path, graph: "openvino.Model") -> str:
    """With the weights, which ONNX and OpenVINO may keep in other files."""
    digest = hashlib.sha256(file_sha256(path).encode())
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "Constant":
            digest.update(node.data.tobytes())
    return digest.hexdigest()
