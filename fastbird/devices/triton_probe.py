# mypy: ignore-errors
"""The smallest kernel, to learn whether Triton works. It stands apart because Triton may not even import."""

import triton
import triton.language as tl


@triton.jit
def write_one(result):
    tl.store(result, 1.0)
