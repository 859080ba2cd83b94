"""Each transform against values worked out in NumPy. The four mixers of the default recipe are in test_mixers."""

import numpy as np
import pytest
import scipy.signal
import torch

from fastbird import transform
from tests.helpers import batch_of

ROWS = 32


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def waves(samples=8000, **fields):
    return batch_of(torch.randn(ROWS, samples) * torch.rand(ROWS, 1), torch.eye(ROWS), **fields)


def test_trimix_sums_up_to_three_mixable_rows_and_ors_their_labels():
    batch = batch_of(torch.eye(ROWS), torch.eye(ROWS), mixable=torch.arange(ROWS) >= 4)
    out = transform("trimix")(batch)
    assert torch.equal(out.targets, (out.inputs > 0).float())
    assert {n for _ in range(20) for n in transform("trimix")(batch).targets[4:].sum(1).tolist()} == {1, 2, 3}
    assert 0.8 <= out.inputs[out.inputs > 0].min() < 0.85 and 1.15 < out.inputs.max() <= 1.2
    assert torch.equal(out.inputs[:4], batch.inputs[:4]) and not out.inputs[4:, :4].any()


@pytest.mark.parametrize("kind", ["gaussian-noise", "pink-noise", "band-noise", "clutter", "background-noise"])
def test_noise_has_the_asked_level_in_the_chosen_rows(kind):
    batch = waves(noise=torch.randn(3, 4000))
    out = transform(kind, min_snr_db=6, max_snr_db=6)(batch)
    added = (out.inputs - batch.inputs).numpy()
    changed = added.any(axis=1)
    ratios = np.square(batch.inputs.numpy()[changed]).sum(1) / np.square(added[changed]).sum(1)
    np.testing.assert_allclose(10 * np.log10(ratios), 6, atol=0.01)
    assert 6 < changed.sum() < 26 and torch.equal(out.targets, batch.targets)


def added_noise(kind, batch):
    return (transform(kind, rows=1.0)(batch).inputs - batch.inputs).numpy()


@pytest.mark.parametrize(("kind", "slope"), [("gaussian-noise", 0), ("pink-noise", -1)])
def test_noise_has_its_colour(kind, slope):
    frequencies, power = scipy.signal.welch(added_noise(kind, waves(64_000))[0], nperseg=512)
    assert np.polyfit(np.log(frequencies[5:-1]), np.log(power[5:-1]), 1)[0] == pytest.approx(slope, abs=0.05)


def test_band_noise_fills_one_band_and_background_noise_is_the_given_audio():
    spectrum = np.abs(np.fft.rfft(added_noise("band-noise", waves())[0]))
    inside = np.flatnonzero(spectrum > 1e-3 * spectrum.max())
    assert 0.04 < np.ptp(inside) / len(spectrum) < 0.51 and len(inside) > 0.99 * np.ptp(inside)
    batch = waves(noise=torch.randn(3, 8000))
    likeness = np.corrcoef(added_noise("background-noise", batch), batch.noise)[:ROWS, ROWS:]
    assert (likeness.max(axis=1) > 0.999).all() and set(likeness.argmax(axis=1)) == {0, 1, 2}


def test_rows_that_become_noise_alone_lose_their_call_and_their_labels():
    batch = waves(noise=torch.ones(1, 8000), weights=torch.full((ROWS, ROWS), 0.2))
    out = transform("background-noise", rows=1.0, alone=0.5)(batch)
    is_bare = out.inputs.std(1) < 1e-6
    assert torch.equal(out.targets.sum(1) == 0, is_bare) and 6 < is_bare.sum() < 26
    assert torch.equal(out.weights[:, 0], torch.where(is_bare, 1, 0.2))


def test_shift_rotates_each_row_by_its_own_amount():
    out = transform("shift", rows=1.0, share=0.2)(batch_of(torch.arange(100.0).repeat(ROWS, 1), torch.eye(ROWS)))
    offsets = [(int(row[0]) + 50) % 100 - 50 for row in out.inputs]
    assert all(np.array_equal(row, np.roll(np.arange(100), -by)) for row, by in zip(out.inputs, offsets, strict=True))
    assert -20 <= min(offsets) < -10 and 10 < max(offsets) <= 20


def test_clip_limits_each_row_to_a_share_of_its_own_peak():
    batch = waves()
    limits = np.abs(batch.inputs.numpy()).max(axis=1, keepdims=True) / 2
    out = transform("clip", rows=1.0, min_level=0.5, max_level=0.5)(batch)
    np.testing.assert_allclose(out.inputs, np.clip(batch.inputs.numpy(), -limits, limits))


@pytest.mark.parametrize("shape", [(ROWS, 200), (ROWS, 3, 200)])
def test_time_masks_are_single_stretches_across_all_bands(shape):
    out = transform("time-mask", rows=1.0, stripes=1, share=0.25)(batch_of(torch.ones(shape), torch.eye(ROWS)))
    dropped = out.inputs.reshape(ROWS, -1, 200).numpy() == 0
    assert (dropped == dropped[:, :1]).all() and 40 < dropped[:, 0].sum(1).max() <= 50
    assert (np.abs(np.diff(dropped[:, 0].astype(int), prepend=0, append=0)).sum(1) <= 2).all()


def test_frame_mask_drops_half_of_the_frames_whole():
    out = transform("frame-mask")(batch_of(torch.ones(ROWS, 4, 300), torch.eye(ROWS))).inputs
    assert (out == out[:, :1]).all() and float(out.mean()) == pytest.approx(0.5, abs=0.02)
    assert not torch.equal(out[0], out[1])


def test_time_stretch_interpolates_about_the_middle():
    batch = batch_of(torch.randn(2, 3, 41), torch.eye(2))
    out = transform("time-stretch", rows=1.0, min_rate=0.8, max_rate=0.8)(batch)
    expected = np.interp(20 + 0.8 * np.arange(-20, 21), np.arange(41), batch.inputs[1, 2])
    np.testing.assert_allclose(out.inputs[1, 2], expected, atol=1e-4)


def test_mixture_mask_takes_the_mean_with_one_partner_in_stripes_and_keeps_the_targets():
    batch = batch_of(torch.arange(ROWS).float().view(-1, 1, 1).expand(-1, 40, 60), torch.eye(ROWS))
    out = transform("mixture-mask", rows=1.0, share=0.3)(batch)
    assert torch.equal(out.targets, batch.targets)
    changed = out.inputs != batch.inputs
    assert torch.equal(changed, changed.all(2)[:, :, None] | changed.all(1)[:, None])
    others = [set((2 * out.inputs[row][changed[row]] - row).tolist()) for row in range(ROWS)]
    assert all(len(found) <= 1 for found in others) and len(set().union(*others) & set(range(ROWS))) > 20


def test_soundscape_mix_is_even_and_sharpens_the_pseudo_labels():
    soundscapes = batch_of(torch.tensor([[0.0, 8], [0, 1]]), torch.tensor([[0.5, 0.9], [0, 0.1]]))
    batch = batch_of(torch.tensor([[2.0, 0], [3, 0]]), torch.tensor([[1.0, 0], [0, 0]]), soundscapes=soundscapes)
    out = transform("soundscape-mix", power=2.0)(batch)
    assert out.inputs.tolist() == [[2, 2], [3, 3]]
    np.testing.assert_allclose(out.targets, [[1, 0.81], [0, 0.01]], rtol=1e-5)
