import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

import fastbird
from fastbird.cli.made_up_calls import SPECIES, recording, write_soundscapes, write_training_set, write_wav
from tests.helpers import TINY

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_training_set(folder, per_species=5)
    write_soundscapes(folder, count=2, seconds=15)
    taxa = [f"{name},The {name},Avis {name}us,order{at % 2},family{at % 3}" for at, name in enumerate(SPECIES)]
    header = "SPECIES_CODE,PRIMARY_COM_NAME,SCI_NAME,ORDER1,FAMILY"
    (folder / "eBird_Taxonomy.csv").write_text("\n".join([header, *taxa]))
    return folder


@pytest.fixture(scope="session")
def shards(corpus):
    return fastbird.shard(corpus / "train_audio", out=corpus / "shards", workers=1)


@pytest.fixture(scope="session")
def run(corpus, shards):
    return fastbird.train(shards, overrides=TINY, epochs=6, out=corpus / "run", device="cpu")


@pytest.fixture(scope="session")
def model(corpus, run):
    return fastbird.export(run, out=corpus / "model")


@pytest.fixture(scope="session")
def background(corpus):
    random = np.random.default_rng(5)
    for number in range(3):
        write_wav(corpus / "background" / f"{number}.wav", recording([], 12, random))
    return fastbird.shard(corpus / "background", unlabelled=True, out=corpus / "background-shards")


@pytest.fixture
def own_shards(shards):
    """A copy, for tests that write side tables."""
    return fastbird.ShardSet(shutil.copytree(shards, "shards/own"))


@pytest.fixture
def soundscapes(corpus):
    return fastbird.shard(corpus / "soundscapes", unlabelled=True, workers=1)


@pytest.fixture(scope="session")
def birdnet(corpus):
    from tests.embedders import write_birdnet  # whose libraries a machine for the GPU tests may lack

    return write_birdnet(corpus)
