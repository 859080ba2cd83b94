"""These run on the GPU where there is one, and otherwise under Triton's interpreter."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from fastbird.feed.decoders import libflac
from fastbird.shards.codec import FRAME_SAMPLES, MAX_FRAME_BYTES, flac_header
from tests.flac_frames import random_frame, sealed
from tests.helpers import RATE, python

kernel = pytest.importorskip("fastbird.feed.flac_kernel")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = ["silence", "constant", "full-scale noise", "clicks", "wasted bits", "tone", "square", "quiet noise"]


def decode(frames, sizes):
    """Each frame is a row of its own."""
    ends = np.cumsum([len(frame) for frame in frames])
    content = b"".join(frames) + bytes(8 + -ends[-1] % 4)
    bounds = np.stack([np.append(0, ends[:-1]), ends], axis=1)
    pcm = torch.zeros(len(frames), FRAME_SAMPLES, dtype=torch.int16, device=DEVICE)
    arrays = np.frombuffer(content, np.uint8), bounds, [[size, 0, size] for size in sizes]
    damaged = kernel.decode_into(pcm, *(torch.tensor(array, device=DEVICE) for array in arrays))
    return [row[:size] for row, size in zip(pcm.cpu().numpy(), sizes, strict=True)], damaged.cpu().numpy()[:, 0]


def signal(kind, length, seed):
    random, time = np.random.default_rng(seed), np.arange(length)
    wave = np.sin(time * random.uniform(0.01, 3))
    return {
        "silence": 0 * time,
        "constant": 0 * time + random.integers(-32768, 32768),
        "full-scale noise": random.integers(-32768, 32768, length),
        "clicks": (random.random(length) < 0.004) * random.choice([-32768, 32767], length),
        "wasted bits": (wave * 100).astype(int) << random.integers(1, 9),
        "tone": wave * 32000 + random.normal(0, 20, length),
        "square": np.where(wave > 0, 32767, -32768),
        "quiet noise": random.integers(-2, 3, length),
    }[kind].astype(np.int16)


def random_frames(seed, count, sizes):
    random = np.random.default_rng(seed)
    drawn = (random_frame(random, int(random.choice(sizes))) for _ in range(count))
    return [(frame, samples) for frame, samples in drawn if len(frame) <= MAX_FRAME_BYTES]


# A launch costs the interpreter the same for one signal as for a hundred, so each example holds many.
@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@example([(kind, length, 1) for kind in KINDS for length in (1, 4, 17, 1024, 1025, 1216, 2047, 2304)])
@given(
    st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, 3000), st.integers(0, 2**32)), min_size=60, max_size=60)
)
def test_matches_libflac_on_what_the_encoder_emits(signals):
    encode = pytest.importorskip("fastbird.shards.encode")
    frames, expected = [], []
    for kind, length, seed in signals:
        pcm = signal(kind, length, seed)
        stored = encode.encode_pcm([pcm], RATE, "flac")
        np.testing.assert_array_equal(libflac(stored.content), pcm)
        offsets = stored.frame_offsets
        frames += [stored.content[begin:end] for begin, end in pairwise(offsets)]
        expected += np.split(pcm, range(FRAME_SAMPLES, length, FRAME_SAMPLES))
    decoded, damaged = decode(frames, [len(samples) for samples in expected])
    assert not damaged.any()
    np.testing.assert_array_equal(np.concatenate(decoded), np.concatenate(expected))


def test_matches_libflac_on_every_legal_form_of_frame():
    frames, expected = zip(*random_frames(0, 600, [1, 7, 16, 32, 33, 64, 128, 192, 256, 257]), strict=True)
    for frame, samples in zip(frames, expected, strict=True):
        np.testing.assert_array_equal(libflac(flac_header(RATE, len(samples)) + frame), samples)
    decoded, damaged = decode(frames, [len(samples) for samples in expected])
    assert not damaged.any()
    np.testing.assert_array_equal(np.concatenate(decoded), np.concatenate(expected))


def test_flags_every_flipped_bit_and_spares_the_neighbours():
    frames, expected = [], []
    for frame, samples in random_frames(1, 8, [16, 32]):
        for bit in range(8 * len(frame)):
            flipped = bytearray(frame)
            flipped[bit // 8] ^= 1 << bit % 8
            frames += [bytes(flipped), frame]
            expected += [samples, samples]
    decoded, damaged = decode(frames, [len(samples) for samples in expected])
    assert damaged[0::2].all()
    assert not damaged[1::2].any()
    np.testing.assert_array_equal(np.concatenate(decoded[1::2]), np.concatenate(expected[1::2]))


def test_flags_nonsense_even_when_its_crc_holds():
    random = np.random.default_rng(2)
    frames = []
    for frame, _ in random_frames(2, 60, [32]):
        body = frame[:-2]
        frames += [sealed(body + bytes(3)), sealed(body[:-2]), sealed(body[:5] + bytes(300)), b"", bytes(64)]
        frames += [sealed(random.bytes(90)), sealed(body + bytes(MAX_FRAME_BYTES))[: MAX_FRAME_BYTES + 9]]
    assert decode(frames, [32] * len(frames))[1].all()


def test_flags_a_frame_of_another_length_and_bounds_outside_the_buffer():
    ((frame, _),) = random_frames(3, 1, [32])
    assert decode([frame, frame], [32, 31])[1].tolist() == [False, True]
    bounds = torch.tensor([[-8, 20], [2**40, 2**40 + 20], [30, 10], [50, 64]], device=DEVICE)
    pcm, runs = (torch.zeros(4, 32, dtype=torch.int16, device=DEVICE), torch.tensor([[32, 0, 32]] * 4, device=DEVICE))
    assert kernel.decode_into(pcm, torch.zeros(64, dtype=torch.uint8, device=DEVICE), bounds, runs).all()
    assert not pcm.any()


def test_compiles_for_turing_ampere_and_hopper():
    script = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from fastbird.feed.flac_kernel import WARP, decode_frames

types = ["*i32", "*i64", "*i64", "*i16", "*i8", "i32", "i32", "i32", "i32", "constexpr"]
source = ASTSource(decode_frames, dict(zip(decode_frames.arg_names, types, strict=True)), {"LANES": WARP})
for capability in (75, 80, 90):
    kernel = triton.compile(source, GPUTarget("cuda", capability, WARP), {"num_warps": 1})
    print(f".target sm_{capability}" in kernel.asm["ptx"] and len(kernel.asm["cubin"]) > 1000)
"""
    assert python("-c", script, TRITON_INTERPRET="0").split() == ["True"] * 3
