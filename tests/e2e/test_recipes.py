"""Every built-in recipe's whole chain, shrunk by overrides alone."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import fastbird
from fastbird import FastbirdError
from fastbird.cli import main
from fastbird.training.build import build_feed
from fastbird.training.world import World
from tests.helpers import CPU, TINY, job_of, train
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
