"""From a folder of soundscapes to scores. Each loads a model, and returns a function that counts windows."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import timm
import torch

from benchmarks.corpus import RATE, WINDOW
from benchmarks.peers.training import LogMel
from fastbird.models.runtime import openvino

Predict = Callable[[Path], int]

_BATCH = 12  # a minute of audio; larger batches fall out of the cache


def competition_script(arch: str, classes: int, members: list[dict[str, int]]) -> Predict:
    """Each distinct torchaudio mel once, then OpenVINO in f32 on batches of 12. A member is its mel's sizes."""
    network = timm.create_model(arch, in_chans=1, num_classes=classes).train()
    with torch.no_grad():
        network(LogMel()(torch.randn(8, WINDOW)))  # plausible batch-norm statistics
    graph = openvino.convert_model(network.eval(), example_input=torch.randn(1, 1, 128, 313))
    mels = {str(sizes): LogMel(**sizes) for sizes in members}
    models = []
    for name in map(str, members):
        graph.reshape(list(mels[name](torch.randn(_BATCH, WINDOW)).shape))
        models.append((name, openvino.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})))

    @torch.inference_mode()
    def predict(folder: Path) -> int:
        scores = []
        for path in sorted(folder.iterdir()):
            for windows in torch.from_numpy(soundfile.read(path, dtype="float32")[0]).view(-1, _BATCH, WINDOW):
                images = {name: mel(windows).numpy() for name, mel in mels.items()}
                logits = (torch.from_numpy(model(images[name])[0]) for name, model in models)
                scores.append(np.mean([each.sigmoid().numpy() for each in logits], 0))
        return len(np.concatenate(scores))

    return predict


def opensoundscape(arch: str, classes: int, workers: int) -> Predict:
    from opensoundscape import CNN, MelSpectrogram
    from opensoundscape.preprocess.actions import Action

    network = timm.create_model(arch, in_chans=1, num_classes=classes).to(memory_format=torch.channels_last)
    model = CNN(network, [str(number) for number in range(classes)], 5.0, RATE, device="cpu", channels=1)
    model.preprocessor.pipeline["to_spec"] = Action(
        MelSpectrogram.from_audio, window_samples=2048, hop_samples=512, n_mels=128, f_min=20
    )
    model.preprocessor.pipeline["bandpass"].bypass = True
    model.preprocessor.height, model.preprocessor.width = 128, 313

    def predict(folder: Path) -> int:
        context = "fork" if workers else None
        paths = [str(path) for path in sorted(folder.iterdir())]
        options = {"activation_layer": "sigmoid", "progress_bar": False}
        scores = model.predict(paths, batch_size=8, num_workers=workers, multiprocessing_context=context, **options)
        return len(scores.dropna())  # a window that fails is NaN

    return predict
