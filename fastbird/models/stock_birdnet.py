"""BirdNET's own classifier as a scorer, straight from its TFLite file."""

import re
from pathlib import Path

import numpy as np

from fastbird import host
from fastbird.errors import FastbirdError
from fastbird.files.folders import PathLike
from fastbird.files.scores import require_class_names
from fastbird.files.tables import normal, read_text
from fastbird.models.birdnet_graph import is_birdnet
from fastbird.models.embedder import birdnet_embedder, read_foreign
from fastbird.models.runtime import Streams, openvino
from fastbird.models.scorer import Outputs, Scorer

_WINDOWS_A_CORE = 16  # in a batch, so that the last layer's 27 MB are read once for them all


class StockBirdnet(Scorer):
    tail = "pad"  # as BirdNET does
    band = 0.0, 15_000.0

    def __init__(self, path: Path, label_file: PathLike | None = None) -> None:
        graph = read_foreign(path)
        if not (is_birdnet(graph) and (embedder := birdnet_embedder(graph, path)) and (dense := embedder.classifier)):
            raise FastbirdError(
                f"Of single files, only BirdNET v2.4's own TFLite model predicts. To use {path} as an embedder, "
                "give it to `fastbird train --recipe probe --embedder`."
            )
        self.classes = _labels(Path(label_file) if label_file else _beside(path), len(dense.bias))
        self.sample_rate = embedder.source.sample_rate
        self.window_samples = embedder.source.window_samples
        self.name = path.name
        self.identity = embedder.source.sha256
        self.batch_windows = _WINDOWS_A_CORE * host.cores()
        self._embedder = embedder
        ops = openvino.opset13
        embeddings = ops.parameter([-1, self._embedder.width], np.float32)
        probabilities = ops.sigmoid(ops.add(ops.matmul(embeddings, dense.weights, False, True), dense.bias))
        self._classifier = Streams(openvino.Model([probabilities], [embeddings]))

    def outputs(self, windows: np.ndarray) -> Outputs:
        embeddings = self._embedder(windows, self.sample_rate)
        return {"probabilities": self._classifier.infer(embeddings)[0], "embeddings": embeddings}


def _beside(model: Path) -> Path:
    path = model.with_name(re.sub(r"_Model(_\w+)?$", "", model.stem) + "_Labels.txt")
    if not path.is_file():
        raise FastbirdError(f"There is no {path.name} beside {model}. Name BirdNET's labels with --label-file.")
    return path


def _labels(path: Path, count: int) -> list[str]:
    labels = [line.strip() for line in normal(read_text(path)).splitlines() if line.strip()]
    if len(labels) != count or len(set(labels)) != count:
        raise FastbirdError(
            f"{path} has {len(set(labels))} different labels in {len(labels)} lines, and the model has {count} "
            "classes. Give its own label file; --species chooses among them."
        )
    require_class_names(labels)
    return labels
