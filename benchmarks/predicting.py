"""Prediction, in windows a second: from Ogg files to scores, with the model loaded."""

import shutil
from functools import cache, partial
from pathlib import Path

import fastbird
from benchmarks.harness import Contender, rates
from fastbird import host

SAMPLE = Path(__file__).parent / "sample"
_REPEATS = 2


@cache
def model_of(arch: str, work: Path, members: int = 1, in_float: float | None = None) -> Path:
    """A barely trained model, since speed does not depend on what it has learnt. Its members are copies.

    With `in_float` it is INT8, but for that share of its convolutions: the first ones, which cost the most.
    """
    int8 = in_float is not None
    if members == 1 and not int8:
        options = {"arch": arch, "pretrained": False, "epochs": 1, "batch_size": 8, "device": "cpu"}
        fastbird.train(SAMPLE, out=work / f"{arch}-run", **options)
        return fastbird.export(work / f"{arch}-run", out=work / arch).path
    model = fastbird.Model(shutil.copytree(model_of(arch, work), work / f"{arch}-{members}-{in_float}"))
    member = model.manifest.members[0].model_copy(update={"share": 1 / members})
    if int8:
        import numpy as np

        from fastbird.exporting.graphs import convert, save_graph
        from fastbird.exporting.int8 import quantise

        scorer = fastbird.Run(work / f"{arch}-run").scorer()
        powers = np.random.default_rng(0).exponential(size=(8, 1, 128, 313)).astype(np.float32)
        whole = convert(scorer, scorer.classes)
        nodes = [node for node in whole.get_ordered_ops() if node.get_type_name() != "Constant"]
        layers = [at for at, node in enumerate(nodes) if node.get_type_name().endswith("Convolution")]
        kept = [node.get_friendly_name() for node in nodes[: layers[round(in_float * len(layers))]]]
        graph, weights = save_graph(quantise(whole, powers, kept), model.path / "int8")
        member = member.model_copy(update={"graph": graph, "weights": weights})
    model.manifest.model_copy(update={"members": [member] * members}).write(model.path)
    return model.path


def fastbird_prediction(model_path: Path, folder: Path) -> list[float]:
    model = fastbird.Model(model_path)
    fastbird.predict(min(folder.iterdir()), model)
    return rates(lambda: fastbird.predict(folder, model).scores.height, _REPEATS)


def peer_prediction(name: str, folder: Path, *arguments: object) -> list[float]:
    from benchmarks.peers import prediction

    host.keep_freed_memory()
    predict = getattr(prediction, name)(*arguments)
    first = folder.with_name(f"{folder.name}-first")
    first.mkdir(exist_ok=True)
    shutil.copy(min(folder.iterdir()), first)
    predict(first)
    return rates(lambda: predict(folder), _REPEATS)


def contenders(arch: str, work: Path, folder: Path, members: int = 1) -> dict[str, Contender]:
    classes = len(fastbird.ShardSet(SAMPLE).classes)
    script = partial(peer_prediction, "competition_script", folder, arch, classes, members)
    return {"fastbird": partial(fastbird_prediction, model_of(arch, work, members), folder), "(g) script": script}


def opensoundscape(arch: str, folder: Path) -> dict[str, Contender]:
    peer = partial(peer_prediction, "opensoundscape", folder, arch, len(fastbird.ShardSet(SAMPLE).classes))
    return {"(f) OpenSoundscape": partial(peer, 0), "(f) OpenSoundscape, workers": partial(peer, host.cores())}
