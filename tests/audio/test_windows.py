import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastbird.audio.windows import centred, cut_windows
from fastbird.prediction.predictor import Predictor
from tests.helpers import Peak


def test_times_are_exact_after_twenty_hours():
    blocks = [np.zeros(3600 * 100, np.float32)] * 20  # at 100 Hz, so that it is quick
    scorer = Peak()
    scorer.sample_rate, scorer.window_samples = 100, 500
    (scored,) = Predictor(scorer, 4.9).run([("night", blocks)])
    assert scored.times[-1].tolist() == [71_995.7, 72_000] and scored.outcome.seconds == 72_000


@given(st.lists(st.integers(0, 40), min_size=1).filter(sum), st.integers(1, 20), st.integers(20, 45))
def test_a_longer_window_is_centred_on_its_row_and_hears_the_audio_around_it(sizes, hop, length):
    samples = np.arange(sum(sizes), dtype=np.float32)
    blocks = np.split(samples, np.cumsum(sizes)[:-1])
    for row, wide in zip(cut_windows(blocks, 20, hop, 4), cut_windows(blocks, 20, hop, 4, length), strict=True):
        assert wide[:2] == row[:2] and np.array_equal(centred(wide.samples, 20), row.samples)
        places = row.samples[0] - (length - 20) // 2 + np.arange(length)
        real = (places >= 0) & (places < len(samples))
        assert len(wide.samples) == length and np.array_equal(wide.samples[real], places[real])


@given(st.lists(st.integers(0, 40), min_size=1).filter(sum), st.integers(1, 20))
def test_windows_cover_every_sample_however_the_blocks_fall(sizes, hop):
    samples = np.arange(sum(sizes), dtype=np.float32)
    windows = list(cut_windows(np.split(samples, np.cumsum(sizes)[:-1]), 20, hop, shortest=4))
    assert [window.start for window in windows] == list(range(0, hop * len(windows), hop))
    assert windows[-1].end == len(samples) and all(window.end < len(samples) for window in windows[:-1])
    for start, end, heard in windows:
        clip = samples[max(0, min(start, end - 4)) : end].tolist()
        assert heard.tolist() == (clip * 20)[:20]
