import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastbird.intervals import Intervals

SPANS = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 30)), min_size=1, max_size=12)


@given(SPANS, SPANS)
def test_intervals_find_exactly_the_overlaps(stored, asked):
    (starts, lengths), (firsts, sizes) = np.array(stored).T, np.array(asked).T
    intervals = Intervals(starts, starts + lengths, np.arange(len(stored)))
    crop, interval, shared = intervals.overlaps(firsts, firsts + sizes)
    expected = {
        (row, at): len(common)
        for row, (first, size) in enumerate(asked)
        for at, (start, length) in enumerate(stored)
        if (common := set(range(first, first + size)) & set(range(start, start + length)))
    }
    assert dict(zip(zip(crop, intervals.values[interval], strict=True), shared, strict=True)) == expected
