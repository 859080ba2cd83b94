import pytest

from fastbird import host


def test_an_error_on_the_prefetching_thread_reaches_the_caller_in_order():
    items = host.prefetched((1 / number for number in (1, 2, 0, 4)), depth=3)
    assert [next(items), next(items)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)
