import numpy as np
import pytest
import torch

from fastbird.network.squeezeformer import rotated, side_by_side
from tests.helpers import network_of


def test_rotary_positions_turn_pairs_as_complex_numbers():
    vectors = torch.randn(7, 8)
    turned = (vectors[:, :4] + 1j * vectors[:, 4:]).numpy() * np.exp(1j * np.outer(range(7), [1, 0.1, 0.01, 0.001]))
    np.testing.assert_allclose(rotated(vectors), np.c_[turned.real, turned.imag], atol=1e-5)


def test_the_squeezeformer_has_its_published_shape_and_halves_time_once():
    backbone = network_of("squeezeformer", 3, **{"network.pretrained": False}).backbone
    assert (len(backbone.fine), len(backbone.coarse)) == (7, 10)
    for block, heads, kernel in ((backbone.fine[0], 4, 15), (backbone.coarse[0], 8, 7)):
        assert [part.share for part in block] == [0.5, 0.25, 0.5, 0.25]
        assert block[0].branch.out.in_features == 32 * heads and block[1].branch[0].out_features == 800
        assert block[2].branch[2].convolution.kernel_size == (1, kernel)
    assert backbone(torch.randn(2, 1, 128, 20)).shape == (2, 200, 1, 10)
    raw = torch.tensor([[[1.0], [3.0]]])
    np.testing.assert_allclose(side_by_side(raw)[0], [[1, -1, 0], [3, 1, 0.5]], atol=1e-3)
    residual, x = backbone.fine[0][1].requires_grad_(False), torch.randn(1, 3, 200).expand(500, -1, -1)
    skipped = (residual(x) - torch.nn.functional.layer_norm(x, [200])).abs().amax(dim=(1, 2)) < 1e-5
    assert float(skipped.float().mean()) == pytest.approx(0.2, abs=0.06)
