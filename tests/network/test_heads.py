import math

import numpy as np
import pytest
import torch
from scipy.special import softmax

from tests.helpers import network_of


def head_of(kind):
    head = network_of("test_resnet", 3, **{"network.head.kind": kind}).head.eval().requires_grad_(False)
    grid = torch.randn(2, 4, 5, 96)
    return head, grid, head(grid, grid.mean(dim=(1, 2)))


def test_the_attention_head_gives_each_class_its_own_queries_and_weights():
    head, grid, output = head_of("attention")
    keys, values = head.keys_and_values(grid[1].reshape(20, 96)).numpy().reshape(20, 2, 24, 32).swapaxes(0, 1)
    heard = [softmax(keys[:, at] @ head.queries[at, 2].numpy() / math.sqrt(32)) @ values[:, at] for at in range(24)]
    expected = np.concatenate(heard) @ head.per_class.weight[2].numpy() + head.per_class.bias[2].item()
    assert output.logits[1, 2] == pytest.approx(expected, abs=1e-5)


def test_the_sound_event_head_pools_frame_logits_by_attention_over_time():
    head, grid, output = head_of("sound-event")
    frames = grid[0].numpy().mean(axis=0)
    logits = frames @ head.linear.weight[1].numpy() + head.linear.bias[1].item()
    np.testing.assert_allclose(output.frames[0, :, 1], logits, atol=1e-5)
    assert output.logits[0, 1] == pytest.approx(softmax(frames @ head.attention.weight[1].numpy()) @ logits, abs=1e-5)


def test_the_bands_head_starts_low_and_keeps_frequencies_apart():
    _, grid, output = head_of("bands")
    rows = grid[0].numpy().mean(axis=1)
    bands = ((rows[:-1] + rows[1:]) / 2).T.ravel()  # four rows make three bands
    np.testing.assert_allclose(output.embedding[0], bands / np.linalg.norm(bands), atol=1e-6)
    assert (output.logits.sigmoid() < 0.05).all()


def test_the_bottleneck_is_the_embedding():
    head, grid, output = head_of("bottleneck")
    narrowed = np.maximum(head.bottleneck[0](grid.mean(dim=(1, 2))).numpy(), 0)  # a new batch norm changes nothing
    np.testing.assert_allclose(output.embedding, narrowed, atol=1e-4)
    assert narrowed.shape == (2, 512) and torch.equal(output.logits, head.linear(output.embedding))
