"""Tiny generated embedders: one with BirdNET's structure in TFLite, and a plain one in ONNX."""

from pathlib import Path

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnx import numpy_helper

from fastbird.cli.made_up_calls import SPECIES

LABELS = [*(f"Avis {name}us_The {name}" for name in SPECIES), "Avis alia_Another bird", "Engine_Engine"]
SAMPLES = 144_000
FRAMES = 141
MELS = 24


class TfliteWriter:
    def __init__(self):
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.model = schema.ModelT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []

    def tensor(self, shape, kind="FLOAT32"):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, kind)
        tensor.name = f"t{len(self.graph.tensors)}"
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, values):
        values = np.asarray(values)
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(values.tobytes(), np.uint8)
        self.model.buffers.append(buffer)
        number = self.tensor(values.shape, values.dtype.name.upper())
        self.graph.tensors[number].buffer = len(self.model.buffers) - 1
        return number

    def op(self, name, shape, *inputs, kind="FLOAT32", options=None, **settings):
        """Inputs are the numbers of tensors, or arrays."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        self.model.operatorCodes.append(code)
        operator.opcodeIndex = len(self.model.operatorCodes) - 1
        operator.inputs = [each if isinstance(each, int) else self.constant(each) for each in inputs]
        operator.outputs = [self.tensor(shape, kind)]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            vars(operator.builtinOptions).update(settings)
        self.graph.operators.append(operator)
        return operator.outputs[0]

    def reshape(self, given, *shape):
        return self.op("RESHAPE", shape, given, shape)


def spectrogram(writer, waveform, n_fft, hop, group, random):
    op, bins = writer.op, n_fft // 2 + 1
    places = np.arange(FRAMES)[:, None] * (hop // group) + np.arange(n_fft // group)
    x = writer.reshape(waveform, 1, SAMPLES // group, group)
    x = op("GATHER", [1, *places.shape, group], x, places, options="Gather", axis=1)
    x = op("MUL", [1, FRAMES, n_fft], writer.reshape(x, 1, FRAMES, n_fft), np.hanning(n_fft), options="Mul")
    x = writer.reshape(x, 1, FRAMES, 1, n_fft)
    x = op("RFFT2D", [1, FRAMES, 1, bins], x, [1, n_fft], kind="COMPLEX64", options="Rfft2d")
    x = writer.reshape(op("CAST", [1, FRAMES, 1, bins], x, options="Cast"), FRAMES, bins)
    filters = np.exp(-np.square(np.arange(bins) - np.linspace(1, bins / 2, MELS)[:, None])) * random.uniform(1, 2, bins)
    x = writer.reshape(op("FULLY_CONNECTED", [FRAMES, MELS], x, filters, -1, options="FullyConnected"), 1, FRAMES, MELS)
    x = op("POW", [1, FRAMES, MELS], op("MUL", [1, FRAMES, MELS], x, x, options="Mul"), np.array(0.3), options="Pow")
    x = op("TRANSPOSE", [1, MELS, FRAMES], op("REVERSE_V2", [1, FRAMES, MELS], x, [2]), [0, 2, 1])
    return writer.reshape(x, 1, MELS, FRAMES, 1)


def write_birdnet(folder):
    random = np.random.default_rng(0)
    writer = TfliteWriter()
    op, waveform = writer.op, writer.tensor([1, SAMPLES])
    channels = [spectrogram(writer, waveform, *sizes, random) for sizes in ((256, 1022, 2), (128, 1024, 8))]
    x = op("CONCATENATION", [1, MELS, FRAMES, 2], *channels, options="Concatenation", axis=3)
    kernel = {"options": "Conv2D", "padding": 1, "strideW": 1, "strideH": 1, "fusedActivationFunction": 1}
    x = op("CONV_2D", [1, 1, FRAMES - 1, 32], x, random.normal(0, 0.3, (32, MELS, 2, 2)), np.full(32, -1.0), **kernel)
    x = op("MEAN", [1, 32], x, [1, 2], options="Reducer")
    dense = random.normal(0, 1, (len(LABELS), 32)), random.normal(0, 1, len(LABELS))
    logits = op("FULLY_CONNECTED", [1, len(LABELS)], x, *dense, options="FullyConnected")
    writer.graph.inputs, writer.graph.outputs = [waveform], [logits]
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), b"TFL3")
    (folder / "Tiny_Labels.txt").write_text("\n".join(LABELS))
    (folder / "Tiny_Model_FP32.tflite").write_bytes(builder.Output())
    return folder / "Tiny_Model_FP32.tflite"


def litert_probabilities(path, windows):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    found = []
    for window in windows:
        interpreter.set_tensor(0, window[None].astype(np.float32))
        interpreter.invoke()
        found.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0])
    return 1 / (1 + np.exp(-np.array(found)))


def write_onnx(path, samples="samples", outputs=("label", "embedding")):
    """Log energies in 24 bands, from [batch, samples]. As Perch does, it has further outputs."""
    graph = onnx.parser.parse_graph(f"""
        tiny (float[batch, {samples}] audio) => (float[batch, 24] {outputs[0]}, float[batch, 24] {outputs[1]}) {{
            axis = Constant<value = int64[1] {{1}}>()
            one = Constant<value = float {{1.0}}>()
            mono = Unsqueeze(audio, axis)
            bands = Conv<strides = [100]>(mono, filters)
            levels = Abs(bands)
            peaks = ReduceMax<axes = [2], keepdims = 0>(levels)
            lifted = Add(peaks, one)
            {outputs[1]} = Log(lifted)
            {outputs[0]} = Neg({outputs[1]})
        }}""")
    filters = np.hanning(128) * np.cos(np.linspace(0.05, 3, 24)[:, None, None] * np.arange(128))
    graph.initializer.append(numpy_helper.from_array(filters.astype(np.float32), "filters"))
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), path)
    return Path(path)
