"""BirdNET v2.4 on LiteRT: scoring files, and the plain probe that people fit on its embeddings."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
import soxr
from ai_edge_litert.interpreter import Interpreter
from scipy.special import expit

from fastbird import host

RATE = 48_000
WINDOW = 3 * RATE


class Birdnet:
    """XNNPACK, with the cores split among `interpreters` that each take whole files."""

    def __init__(self, path: Path, interpreters: int, embeddings: bool = False, gain: float = 1.0) -> None:
        self._gain = gain
        self._path = path
        self._embeddings = embeddings
        self._threads = host.cores() // interpreters
        self._pool = ThreadPoolExecutor(interpreters)
        self._local = threading.local()

    def __call__(self, files: list[Path]) -> list[np.ndarray]:
        """For each file, its windows' probabilities or embeddings."""
        return list(self._pool.map(self._of_file, files))

    def _of_file(self, file: Path) -> np.ndarray:
        if not hasattr(self._local, "interpreter"):
            # The embedding is no output, and is overwritten unless all tensors are kept.
            kept = {"experimental_preserve_all_tensors": self._embeddings}
            self._local.interpreter = Interpreter(str(self._path), num_threads=self._threads, **kept)
            self._local.interpreter.allocate_tensors()
        interpreter = self._local.interpreter
        wanted = interpreter.get_output_details()[0]["index"] - self._embeddings
        samples, rate = soundfile.read(file, dtype="float32")
        samples = soxr.resample(samples, rate, RATE) * self._gain
        found = []
        for window in np.pad(samples, (0, -len(samples) % WINDOW)).reshape(-1, 1, WINDOW):
            interpreter.set_tensor(0, window)
            interpreter.invoke()
            found.append(interpreter.get_tensor(wanted)[0])
        return np.array(found) if self._embeddings else expit(np.array(found))


class PlainProbe:
    """Logistic regression on the embedding of every window, labelled by its folder."""

    def __init__(self, path: Path, train_audio: Path) -> None:
        from sklearn.linear_model import LogisticRegression

        self._embed = Birdnet(path, host.cores(), embeddings=True)
        files = sorted(train_audio.glob("*/*"))
        embeddings = self._embed(files)
        labels = np.repeat([file.parent.name for file in files], [len(each) for each in embeddings])
        self._regression = LogisticRegression(max_iter=1000).fit(np.concatenate(embeddings), labels)
        self.classes = self._regression.classes_.tolist()

    def __call__(self, files: list[Path]) -> list[np.ndarray]:
        return [self._regression.predict_proba(each) for each in self._embed(files)]
