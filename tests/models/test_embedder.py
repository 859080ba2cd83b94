from pathlib import Path

import numpy as np
import onnx
import pytest

from fastbird import FastbirdError
from fastbird.labels.taxonomy import Names, merged
from fastbird.models.embedder import Embedder


def opened(signature, body, gain=1.0):
    graph = onnx.parser.parse_graph(f"tiny {signature} {{ {body} }}")
    graph.initializer.append(onnx.numpy_helper.from_array(np.full((8000, 3), gain, np.float32), "weights"))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    Path("kept.pb").unlink(missing_ok=True)
    onnx.save(model, "tiny.onnx", save_as_external_data=True, location="kept.pb")
    return Embedder.open(Path("tiny.onnx"), 8000, seconds=1)


@pytest.mark.parametrize("shape", ["b, 8000", "b, n", "b, 1, n", "b, 8000, 1", "b, n, 1"])
def test_any_layout_of_one_channel_gives_the_only_vector(shape):
    body = "flat = Flatten(audio)  pooled = MatMul(flat, weights)  frames = Identity(weights)"
    embedder = opened(f"(float[{shape}] audio) => (float[8000, 3] frames, float[b, 3] pooled)", body)
    assert embedder(np.full((2, 8000), 0.5, np.float32), 8000).tolist() == [[4000] * 3] * 2


def test_weights_in_another_file_count_in_the_checksum():
    graph = "(float[b, n] audio) => (float[b, 3] out)", "out = MatMul(audio, weights)"
    first, same, other = (opened(*graph, gain).source.sha256 for gain in (1, 1, 2))
    assert first == same != other


def test_whole_numbers_are_refused():
    with pytest.raises(FastbirdError, match="whole numbers"):
        opened("(int16[b, n] audio) => (float[b, 3] out)", "x = Cast<to = 1>(audio)  out = MatMul(x, weights)")


def test_birdnets_other_sounds_go_by_their_one_name():
    assert Names(merged(["Dog_Dog"])).find("dog") == "Dog_Dog"
    assert Names(merged(["Engine"])).translation(["Engine_Engine", "Engine_room"]) == {"Engine_Engine": "Engine"}
