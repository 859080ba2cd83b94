import pytest
import torch

from fastbird import FastbirdError
from fastbird.training import memory
from fastbird.training.world import World


def test_micro_batches_are_equal_and_have_at_least_eight_rows():
    assert memory.sizes_that_fit(336, 60) == [56, 48, 42, 28, 24, 21, 16, 14, 12, 8]
    assert memory.sizes_that_fit(336, 1) == [8]
    assert memory.sizes_that_fit(4, 100) == [4]
    with pytest.raises(FastbirdError, match="multiple of 8"):
        memory.sizes_that_fit(337, 60)


def test_the_estimate_follows_the_card(monkeypatch):
    card, found = World(torch.device("cuda", 0)), []
    for gigabytes in (8, 80):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=gigabytes * 1e9: (free, free))
        found.append(memory.Estimate(int(220e6), int(2e9), card).sizes(336, "plain")[0])
    assert found == [28, 336]
