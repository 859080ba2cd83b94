"""The docs' commands and examples, run as they stand, on generated audio and with a tiny network."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import fastbird
from fastbird.cli import main
from fastbird.cli.commands import commands
from fastbird.network import heads
from fastbird.recipe import networks
from tests.helpers import ROOT, TINY, network_of
from tests.pages import blocks, run_page

WITH_TESTS_OF_THEIR_OWN = {"field-work.md", "kaggle.md"}
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page.name not in WITH_TESTS_OF_THEIR_OWN
]


@pytest.fixture
def files_that_the_docs_name(corpus, background, model, birdnet, monkeypatch):
    shutil.copytree(corpus / "train_audio", "train_audio")
    shutil.copytree(ROOT / "benchmarks" / "sample", "benchmarks/sample")
    shutil.copytree(corpus / "soundscapes", "soundscapes")
    shutil.copy(birdnet, "BirdNET_GLOBAL_6K_V2.4_Model_FP32.tflite")
    shutil.copy(birdnet.with_name("Tiny_Labels.txt"), "BirdNET_GLOBAL_6K_V2.4_Labels.txt")
    Path("species.txt").write_text("The riser")
    shutil.copytree(corpus / "soundscapes", "season")
    for name in ("background", "labels.csv", "eBird_Taxonomy.csv"):
        (shutil.copytree if name == "background" else shutil.copy)(corpus / name, name)
    Path("birdnet-results").mkdir()
    Path("birdnet-results/all.csv").write_text(
        "Start (s),End (s),Scientific name,Common name,Confidence,File\n0,3,Avis riserus,The riser,0.9,riser/000.wav\n"
    )
    monkeypatch.setattr("fastbird.training.profile._LOADER_SECONDS", 0)
    monkeypatch.setenv("COLUMNS", "200")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_every_command_of_a_page_runs(page, files_that_the_docs_name, shards, monkeypatch):
    script = "".join(blocks(page, "sh"))
    if "shard --src train_audio" not in script:  # it starts from an earlier page's set
        shutil.copytree(shards, "shards/train_audio")
    run_page(page)


def test_the_examples_of_set_work(run):
    examples = {
        name: [re.search(r"as in (.*)", each.help)[1] for each in command.params if each.name == "overrides"]
        for name, command in commands.commands.items()
    }
    in_recipes_page = re.search(r"`--set ('postprocess.*?)`", (ROOT / "docs" / "recipes.md").read_text())[1]
    for number, example in enumerate([*examples["export"], in_recipes_page]):
        assert main(["export", str(run.path), "--out", f"model-{number}", "--set", *shlex.split(example)]) == 0
        assert fastbird.Model(f"model-{number}").postprocess
    for example in examples["train"] + examples["recipes"]:
        assert main(["recipes", "sumix", "--set", example]) == 0


def test_the_python_example_of_the_training_page(files_that_the_docs_name, monkeypatch, capsys):
    usual = fastbird.train
    tiny = lambda data, overrides, **options: usual(data, overrides=TINY | overrides, **options)  # noqa: E731
    monkeypatch.setitem(vars(fastbird), "train", tiny)
    exec(*blocks(ROOT / "docs" / "training.md", "python"), {"fastbird": fastbird})
    assert "roc_auc" in capsys.readouterr().out


def test_the_map_names_files_that_exist_and_its_head_works():
    page = ROOT / "docs" / "code.md"
    for name in re.findall(r"`([\w/]+\.py)`", page.read_text()):
        assert (ROOT / "fastbird" / name).exists() or (ROOT / name).exists(), name
    namespace = vars(networks) | vars(heads)
    exec(*blocks(page, "python"), namespace)
    network = network_of("test_resnet")
    network.head = namespace["MaximumHead"](namespace["MaximumHeadSpec"](), network.backbone, 3)
    assert network(heads.torch.randn(2, 32, 32)).logits.shape == (2, 3)


def test_the_examples_of_parts_from_python(own_shards):
    examples = blocks(ROOT / "docs" / "extending.md", "python")
    namespace = {}
    for example in examples:
        exec(example, namespace)
    assert len(examples) == 5 and namespace["loss"].isfinite()
    with pytest.raises(fastbird.FastbirdError, match="encoder from Python"):
        fastbird.export("runs/own-encoder", out="again")
    weights = {fastbird.Run(path).weights_sha256 for path in Path("runs").iterdir()}
    assert (
        fastbird.train(overrides=namespace["small"], arch="timm/test_resnet").weights_sha256 not in weights
        and len(weights) == 3
    )
