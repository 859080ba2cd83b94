import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import plan_over


@given(st.lists(st.integers(1, 500), min_size=1, max_size=20), st.integers(1, 12), st.integers(0, 99))
def test_the_plan_fills_every_batch_and_visits_each_recording_once_an_epoch(lengths, half_batch, seed):
    samples, count = np.array(lengths), len(lengths)
    plan, twin = (plan_over(samples, 100, 2 * half_batch, seed) for _ in range(2))
    steps = [plan.crops(step) for step in range(plan.steps_for(3))]
    visits = np.concatenate([crops.recording for crops in steps])[: 3 * count].reshape(3, count)
    assert (np.sort(visits) == np.arange(count)).all()
    for step, crops in reversed(list(enumerate(steps))):
        assert len(crops.start) == 2 * half_batch
        assert (crops.start >= 0).all() and (crops.start + crops.length <= samples[crops.recording]).all()
        for rank in range(2):
            share = twin.crops(step, rank, 2)
            assert (share.recording == crops.recording[rank::2]).all() and (share.start == crops.start[rank::2]).all()


def test_crops_differ_by_epoch_and_by_seed():
    plans = [plan_over(np.full(8, 10**6), 100, 8, seed) for seed in (0, 1)]
    assert len({tuple(np.sort(plan.crops(step).start)) for plan in plans for step in range(2)}) == 4
