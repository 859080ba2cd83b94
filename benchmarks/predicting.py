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
def model_of(arch: str, work: Path, members: int = 1) -> Path:
    """A barely trained model, since speed in f32 does not depend on what it has learnt. Its members are copies."""
    if members == 1:
        options = {"arch": arch, "pretrained": False, "epochs": 1, "batch_size": 8, "device": "cpu"}
        fastbird.train(SAMPLE, out=work / f"{arch}-run", **options)
        return fastbird.export(work / f"{arch}-run", out=work / arch).path
    model = fastbird.Model(shutil.copytree(model_of(arch, work), work / f"{arch}-{members}"))
    member = model.manifest.members[0].model_copy(update={"share": 1 / members})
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
    script = partial(peer_prediction, "competition_script", folder, arch, classes, [{}] * members)
    return {"fastbird": partial(fastbird_prediction, model_of(arch, work, members), folder), "(g) script": script}


def opensoundscape(arch: str, folder: Path) -> dict[str, Contender]:
    peer = partial(peer_prediction, "opensoundscape", folder, arch, len(fastbird.ShardSet(SAMPLE).classes))
    return {"(f) OpenSoundscape": partial(peer, 0), "(f) OpenSoundscape, workers": partial(peer, host.cores())}
