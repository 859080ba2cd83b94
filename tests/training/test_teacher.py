from pathlib import Path

import pytest
import soxr
import torch

import fastbird
from fastbird import FastbirdError
from fastbird.network.conv_bn import fold_batch_norms
from fastbird.training.build import build_feed, build_network, build_step
from fastbird.training.world import World
from tests.helpers import CPU, job_of, network_of, tone, train, write_audio


def test_a_teacher_must_fit_and_what_it_learnt_does_not_validate(corpus, shards, run):
    job = job_of(shards, recipe="sumix-distill", teacher=run, fold=1)
    assert job.leaked == 5 and not len(job.validation)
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


def test_teachers_on_other_front_ends_hear_the_students_mix(corpus, shards, run):
    slower = fastbird.shard(corpus / "train_audio", sample_rate=16_000, out="slower", workers=1)
    others = [
        train(shards, {"frontend.hop": 1000, "frontend.n_mels": 24}, epochs=1, fold=1),
        train(slower, {"frontend.sample_rate": 16_000, "plan.seconds": 2.5, "frontend.size": [32, 20]}, epochs=1),
    ]
    job = job_of(shards, {"spectrogram.cutmix": "off"}, teacher=[run, *others])
    assert job.recipe.needs_teacher and job.leaked == 5
    step = build_step(job, World(CPU), False, None)
    batch = build_feed(job, World(CPU)).load(job.plan.crops(0))
    torch.manual_seed(0)
    taught = step.prepare(batch, [1, 1, 0, 0, 0])  # of the mixes, mixup alone

    def probabilities(teacher):
        scorer = teacher.scorer()
        heard = torch.from_numpy(soxr.resample(batch.inputs.numpy().T, 32_000, scorer.sample_rate).T.copy())
        torch.manual_seed(0)
        mixed = fastbird.transform("mixup")(batch._replace(inputs=scorer.frontend(heard)))
        torch.testing.assert_close(mixed.targets, taught.targets)
        return scorer.network(mixed.inputs).logits.sigmoid()

    expected = torch.stack([probabilities(teacher) for teacher in (run, *others)]).mean(0)
    torch.testing.assert_close(taught.teacher.sigmoid(), expected, atol=2e-3, rtol=0)
    student = train(shards, teacher=[run, *others], epochs=1)
    assert student.learnt >= run.learnt | others[0].learnt | others[1].learnt


@pytest.mark.parametrize("arch", ["rexnet150", "efficientnet_b2"])
def test_a_teachers_inference_form_has_no_batch_norm_and_the_same_output(arch):
    network, inputs = network_of(arch).tuned_for(CPU), torch.randn(4, 32, 40)
    network(inputs)
    lean = fold_batch_norms(network.eval(), inputs)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in lean.modules())
    other = torch.randn(2, 32, 80)
    torch.testing.assert_close(lean(other).logits, network(other).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        ({"loss": [{"kind": "focal", "weight": 3.0}]}, {"focal": 3, "kl-teacher-student": 6}),
        ({"loss": [{"kind": "cross-entropy"}]}, {"cross-entropy": 1, "kl-teacher-student": 10}),  # of 5 classes
        ({"loss.kl-teacher-student.temperature": 1.0}, {"bce": 1, "kl-teacher-student": 2}),
        ({"loss.kl-student-teacher.weight": 5.0}, {"bce": 1, "kl-student-teacher": 5}),
    ],
)
def test_the_teachers_term_weighs_twice_the_loss_as_the_user_has_set_it(shards, run, overrides, weights):
    assert {term.kind: term.weight for term in job_of(shards, overrides, teacher=run).recipe.loss} == weights


def test_a_student_starts_from_the_teacher_that_is_most_like_it(shards, run):
    teachers = [train(shards, {"frontend.n_mels": 24}, epochs=1), run]
    job = job_of(shards, teacher=teachers, pretrained=None)
    assert job.recipe.update.lr == run.recipe.update.lr / 2
    torch.testing.assert_close(build_network(job, True).state_dict(), run.network().state_dict())
    for options in ({"pretrained": False}, {"recipe": "sumix-distill"}, {"arch": "timm/test_efficientnet"}):
        assert job_of(shards, teacher=teachers, **{"pretrained": None} | options).start is None
