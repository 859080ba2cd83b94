from collections import Counter

import numpy as np
import pytest

import fastbird
from tests.helpers import job_of, tone, write_audio


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ({}, [16, 4, 1]),
        ({"plan.balance": 0}, [7, 7, 7]),
        ({"plan.balance": 0.5}, [12, 6, 3]),
        ({"plan.least_crops": 6}, [16, 6, 6]),
    ],
)
def test_an_epoch_draws_classes_by_a_power_of_their_share_and_at_least_so_often(plan, expected):
    for number, species in enumerate("a" * 16 + "b" * 4 + "c" + "n" * 2):
        write_audio(f"audio/{species.replace('n', 'noise')}/{number}.wav", tone(0.1, 500 + number))
    job = job_of(fastbird.shard("audio", workers=1), plan, fold=None)
    draws = job.plan.labelled
    assert len(draws) == sum(expected) + 2
    recordings = draws.at(np.arange(200 * len(draws)))[0]
    counts = Counter(job.data.index["primary"].gather(recordings))
    assert [counts[name] / 200 for name in ("a", "b", "c", None)] == pytest.approx([*expected, 2], abs=0.3)
    assert len(set(recordings)) == 23
    np.testing.assert_array_equal(
        job_of(job.data, plan, fold=None).plan.crops(3).recording, job.plan.crops(3).recording
    )
