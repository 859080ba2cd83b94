"""BirdNET v2.4's TFLite graph, rewritten so that OpenVINO can run it.

OpenVINO has no RFFT2D. But BirdNET keeps only the FFT's real part, so its window, FFT and mel filters are linear
together, and each of its two spectrograms is one strided convolution of the waveform.
"""

from typing import Any, NamedTuple

import numpy as np

from fastbird.models.runtime import openvino

SAMPLE_RATE = 48_000
LICENCE = "CC BY-NC-SA 4.0"

ops = openvino.opset13


class Dense(NamedTuple):
    weights: np.ndarray  # [classes, width]
    bias: np.ndarray  # [classes]


def is_birdnet(graph: "openvino.Model") -> bool:
    return len(_of_type(graph, "Rfft2d")) == 2


def split(graph: "openvino.Model") -> tuple["openvino.Model", Dense | None]:
    """The graph from a waveform to its embedding, and the layer that classifies that, if only one follows.

    The graph's input must have a fixed shape. One of another structure raises a `LookupError`.
    """
    ffts = _of_type(graph, "Rfft2d")
    joined = _after(_after(ffts[0], "ReverseSequence"), "Concat")
    channels = [_spectrogram(_before(source.get_node(), "Rfft2d")) for source in joined.input_values()]
    # TFLite has [1, mels, frames, 2], but OpenVINO may have put off the transpose.
    mels = openvino.Dimension(channels[0].output(0).shape[2])
    order = [0, 3, 2, 1] if joined.output(0).partial_shape[2] == mels else [0, 2, 3, 1]
    joined.output(0).replace(ops.transpose(ops.concat(channels, 1), order).output(0))
    graph.validate_nodes_and_infer_types()

    pooled = _of_type(graph, "ReduceMean")[-1]
    embedder = openvino.Model([pooled.output(0)], graph.get_parameters())
    layers = _of_type(graph, "MatMul")
    if len(layers) != 1:
        return embedder, None
    return embedder, Dense(_constant(layers[0]), _constant(_after(layers[0], "Add")).ravel())


def _spectrogram(fft: Any) -> Any:
    """[1, 1, mels, frames], with the highest band first."""
    windowed = _before(fft, "Multiply")
    framed = _before(windowed, "Gather")  # of groups of samples
    grouped = _before(framed, "Reshape")
    mel = _after(fft, "MatMul")
    window = _constant(windowed).astype(np.float64)
    frames = windowed.output(0).shape[1]
    group_numbers = openvino.Model([framed.input_value(1)], [_before(fft, "Parameter")]).clone()
    folding = openvino.passes.Manager()
    folding.register_pass(openvino.passes.ConstantFolding())
    folding.run_passes(group_numbers)
    hop = int(_constant(group_numbers.get_results()[0], 0)[1, 0]) * grouped.output(0).shape[2]

    cosines = np.fft.rfft(np.eye(len(window))).real  # [samples, bins]
    kernel = _constant(mel)[::-1] @ cosines.T * window  # [mels, samples]
    waveform = ops.reshape(grouped.input_value(0), [1, 1, -1], False)
    # BirdNET's scaling turns silence into an offset, whose rounding in a long sum would be heard as sound.
    offset = ops.reduce_mean(waveform, [2], True)
    bands = ops.convolution(ops.subtract(waveform, offset), kernel[:, None].astype(np.float32), [hop], [0], [0], [1])
    bands = ops.add(bands, ops.multiply(offset, kernel.sum(axis=1)[None, :, None].astype(np.float32)))
    compressed = ops.power(ops.multiply(bands, bands), _constant(_after(mel, "Power")))
    return ops.reshape(compressed, [1, 1, len(kernel), frames], False)


def _of_type(graph: "openvino.Model", kind: str) -> list[Any]:
    return [node for node in graph.get_ordered_ops() if node.get_type_name() == kind]


def _before(node: Any, kind: str) -> Any:
    """The nearest node of a kind on the way of the data into `node`."""
    while (node := node.input_values()[0].get_node()).get_type_name() != kind:
        pass
    return node


def _after(node: Any, kind: str) -> Any:
    """The nearest node of a kind on the way of the data out of `node`."""
    readers = [target.get_node() for target in node.output(0).get_target_inputs()]
    reader = [each for each in readers if each.get_type_name() != "ShapeOf"].pop()
    return reader if reader.get_type_name() == kind else _after(reader, kind)


def _constant(node: Any, place: int = 1) -> np.ndarray:
    source = node.input_value(place).get_node()
    if source.get_type_name() != "Constant":
        raise LookupError(source.get_type_name())
    return source.get_data().copy()
