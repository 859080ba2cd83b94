from pathlib import Path

import pytest
import torch

import fastbird
from fastbird import FastbirdError
from fastbird.network.conv_bn import fold_batch_norms
from fastbird.training.build import build_feed, build_step
from fastbird.training.world import World
from tests.helpers import CPU, job_of, network_of, tone, write_audio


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


@pytest.mark.parametrize("arch", ["rexnet150", "efficientnet_b2"])
def test_a_teachers_inference_form_has_no_batch_norm_and_the_same_output(arch):
    network, inputs = network_of(arch).tuned_for(CPU), torch.randn(4, 32, 40)
    network(inputs)
    lean = fold_batch_norms(network.eval(), inputs)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in lean.modules())
    other = torch.randn(2, 32, 80)
    torch.testing.assert_close(lean(other).logits, network(other).logits, atol=1e-3, rtol=1e-3)
