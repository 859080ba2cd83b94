import fastbird
from tests.helpers import job_of


def test_our_own_scores_as_an_outside_teacher_keep_what_their_model_learnt(corpus, own_shards, model):
    fastbird.predict(corpus / "train_audio", model, out="own.csv")
    fastbird.annotate(own_shards, source="own.csv")
    job = job_of(own_shards, recipe="outside-scores", fold=1)
    assert job.leaked == (own_shards.index["fold"] == 1).sum() > 0 and not len(job.validation)
