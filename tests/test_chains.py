"""Every built-in recipe's whole chain, shrunk by overrides alone."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import fastbird
from fastbird import FastbirdError
from fastbird.cli import main
from fastbird.training.build import build_feed, build_step
from fastbird.training.world import World
from tests.helpers import CPU, ROOT, TINY, job_of, tone, train, write_audio
from tests.imitated_graphs import captured_beside_uncaptured

SMALL_SQUEEZEFORMER = {
    "network.arch": "squeezeformer",
    "network.squeezeformer": {"blocks": 2, "reduce_after": 1, "width": 16, "head_size": 4},
    "frontend.size": [32, 40],
}


@pytest.fixture
def finish(corpus):
    def train_export_and_predict(shards, overrides=None, **options):
        job = job_of(shards, overrides, **options)
        step = captured_beside_uncaptured(lambda: job)
        batch = step.prepare(build_feed(job, World(CPU)).load(job.plan.crops(0)), [0] * len(step.stages))
        torch.compiler.reset()
        assert torch.compile(step.objective, fullgraph=True, backend="eager", dynamic=False)(batch).isfinite()

        run = train(shards, overrides, **options)
        model = fastbird.export(run, out=f"model-{run.path.name}")
        exported, trained = (fastbird.predict(corpus / "soundscapes", scorer).scores for scorer in (model, run))
        assert exported["start"].to_list() == [0, 5, 10] * 2
        np.testing.assert_allclose(exported[run.classes], trained[run.classes], atol=1e-3)
        assert model.postprocess == run.recipe.postprocess
        return run

    return train_export_and_predict


def test_the_2023_chain(shards, run, finish):
    assert finish(shards, recipe="sumix-time", teacher=run).recipe.needs_teacher


def test_the_2022_chain(corpus, own_shards, background, finish):
    detector = finish(own_shards, recipe="nocall", noise=background)
    assert detector.classes == ["call"] and detector.manifest.metrics["roc_auc"] is not None
    assert fastbird.annotate(own_shards, model=detector).name == "calls"
    first = finish(own_shards, {"epochs": 4}, recipe="taxonomy", noise=background)
    assert first.manifest.metrics["lrap"] == first.metrics["lrap"].max()

    Path("classes.csv").write_text("label\nriser\nnewcomer\nfaller\n")
    fewer = fastbird.shard(corpus / "train_audio", classes="classes.csv", workers=1)
    fastbird.annotate(fewer, model=detector)
    tuned = train(fewer, {"update.lr": 1e-9}, recipe="taxonomy-finetune", init=first, noise=background, fold=None)
    before, after = (run.network().head.linear.weight for run in (first, tuned))
    torch.testing.assert_close(after[[0, 2]], before[[first.classes.index("riser"), 0]])
    assert tuned.learnt > first.learnt


def test_the_2020_chain(corpus, background, finish):
    listed = pl.read_csv(corpus / "train_metadata.csv")
    listed.with_columns(secondary_labels=pl.lit("['hooter']")).write_csv("with-secondary.csv")
    data = fastbird.shard(corpus / "train_audio", metadata="with-secondary.csv", workers=1)
    events = finish(data, recipe="sed")
    frames = fastbird.annotate(data, model=events, table="frames").read()
    covered = frames.group_by("file").agg(seconds=(pl.col("end") - pl.col("start")).sum()).join(data.index, "file")
    np.testing.assert_allclose(covered["seconds"], covered["samples"] / 32_000)
    assert covered.height == 20 and set(frames["label"]) == {"hooter"}
    assert finish(data, {"frontend.size": [32, 48]}, recipe="trimix", noise=background).recipe.shifts == [0, 1024]


def test_the_2024_chain(shards, soundscapes, finish):
    assert set(soundscapes.index["audio_hash"]) < finish(shards, recipe="cad", unlabelled=soundscapes).learnt


def test_the_squeezeformer_chain(corpus, shards, finish):
    extra = fastbird.shard(corpus / "soundscapes", labels=corpus / "labels.csv", workers=1)
    first = finish(shards, SMALL_SQUEEZEFORMER, recipe="squeezeformer", extra=[extra])
    front_end = {key: value for key, value in (TINY | SMALL_SQUEEZEFORMER).items() if "network" not in key}
    tuned = fastbird.train(shards, recipe="squeezeformer-finetune", overrides=front_end, init=first, device="cpu")
    assert tuned.recipe.network == first.recipe.network and tuned.learnt == first.learnt
    with pytest.raises(FastbirdError, match="does not fit"):
        train(shards, init=first)


def test_quick_then_rounds_of_noisy_student(shards, soundscapes, finish):
    teacher, folders = finish(shards, recipe="quick"), set()
    for round_ in (finish, train):
        fastbird.annotate(soundscapes, model=teacher)
        teacher = round_(shards, recipe="noisy-student", unlabelled=soundscapes)
        folders.add(teacher.path)
    assert len(folders) == 2 and teacher.out_of_fold.height == 5


def test_learning_from_another_models_scores_and_embeddings(corpus, own_shards, model, finish):
    fastbird.predict(corpus / "train_audio", model, out="scores.csv", embeddings="vectors.parquet")
    assert pl.read_parquet("vectors.parquet").schema["embedding"] == pl.Array(pl.Float32, 96)
    for source in ("scores.csv", "vectors.parquet"):
        assert main(["annotate", str(own_shards.path), "--from", source]) == 0
    assert finish(own_shards, {"targets.soft": 0.5}, recipe="outside-embeddings").recipe.uses("cosine")


@pytest.mark.parametrize("arch", ["resnest50d", "eca_nfnet_l0", "regnety_040"])
def test_the_published_networks_trace_without_a_graph_break(arch, shards):
    torch.compiler.reset()
    network = build_step(job_of(shards, arch=arch), World(CPU), False, 8).update.network
    assert torch.compile(network, fullgraph=True, backend="eager")(torch.randn(2, 32, 40)).logits.shape == (2, 5)


def test_a_teacher_must_fit_and_what_it_learnt_does_not_validate(corpus, shards, run):
    job = job_of(shards, recipe="sumix-distill", teacher=run, fold=1)
    assert job.leaked == 5 and not len(job.validation)
    with pytest.raises(FastbirdError, match="another front end: n_mels 32, not 64"):
        job_of(shards, {"frontend.n_mels": 64}, recipe="sumix-distill", teacher=run)
    for name in ("faller", "owl"):
        write_audio(f"other/{name}/a.wav", tone(1))
    with pytest.raises(FastbirdError, match="differ in the classes hooter, owl"):
        job_of(fastbird.shard("other"), recipe="sumix-distill", teacher=run)


def test_the_teacher_scores_the_mixed_input_and_matches_classes_by_name(corpus, run):
    Path("classes.csv").write_text("\n".join(["label", *run.classes[::-1]]))
    job = job_of(
        fastbird.shard(corpus / "train_audio", classes="classes.csv", workers=1), recipe="sumix-distill", teacher=run
    )
    step = build_step(job, World(CPU), False, None)
    batch = step.prepare(build_feed(job, World(CPU)).load(job.plan.crops(0)), [0] * 6)
    torch.testing.assert_close(batch.teacher, run.network()(batch.inputs).logits.flip(1), atol=1e-4, rtol=1e-4)


def test_the_best_epoch_is_the_one_that_is_saved(shards, monkeypatch):
    scores = iter([0.2, 0.9, 0.5])
    short = train(shards, epochs=2, out="short")
    monkeypatch.setattr("fastbird.training.validation.Validation.metrics", lambda _: {"lrap": next(scores)})
    best = train(shards, {"validation.keep": "lrap"}, epochs=3)
    assert best.manifest.metrics["epoch"] == 2 and best.weights_sha256 == short.weights_sha256


def test_frozen_layers_do_not_learn(shards, run):
    before, after = run.network(), train(shards, {"network.frozen": 0.5, "update.ema": 0}, init=run).network()
    same = [torch.equal(*pair) for pair in zip(before.parameters(), after.parameters(), strict=True)]
    assert same == sorted(same, reverse=True) and 0.35 < np.mean(same) < 0.55


def test_every_recipe_is_listed_and_prints_as_toml_that_loads(capsys):
    for name in fastbird.recipes():
        assert main(["recipes", name]) == 0
        Path("mine.toml").write_text(capsys.readouterr().out)
        assert fastbird.load_recipe("mine.toml") == fastbird.load_recipe(name)
        assert f"`{name}`" in (ROOT / "docs" / "recipes.md").read_text()


def test_the_examples_of_parts_from_python(own_shards):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    namespace = {}
    for example in examples:
        exec(example, namespace)
    assert len(examples) == 5 and namespace["loss"].isfinite()
    with pytest.raises(FastbirdError, match="encoder from Python"):
        fastbird.export("runs/own-encoder", out="again")
    weights = {fastbird.Run(path).weights_sha256 for path in Path("runs").iterdir()}
    assert (
        fastbird.train(overrides=namespace["small"], arch="timm/test_resnet").weights_sha256 not in weights
        and len(weights) == 3
    )


def test_a_detector_validates_on_noise_that_it_never_trains_on(shards, background):
    sources = job_of(shards, recipe="nocall", noise=background).sources
    trained, held = (set(sources.noise(0, held).at(np.arange(20))[0]) for held in (False, True))
    assert trained and held and not trained & held


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"network.arch": "timm/test_convnext", "frontend.n_mels": 8}, "cannot take a spectrogram"),
        ({"network.arch": "timm/test_vit", "network.head.kind": "sound-event"}, "gives tokens"),
    ],
)
def test_a_network_that_does_not_suit_the_recipe_is_refused(shards, overrides, cause):
    with pytest.raises(fastbird.FastbirdError, match=cause):
        fastbird.train(shards, overrides=TINY | overrides, device="cpu")


def test_our_own_scores_as_an_outside_teacher_keep_what_their_model_learnt(corpus, own_shards, model):
    fastbird.predict(corpus / "train_audio", model, out="own.csv")
    fastbird.annotate(own_shards, source="own.csv")
    job = job_of(own_shards, recipe="outside-scores", fold=1)
    assert job.leaked == (own_shards.index["fold"] == 1).sum() > 0 and not len(job.validation)
