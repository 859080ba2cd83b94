# mypy: ignore-errors
"""A Triton kernel that decodes mono 16-bit FLAC (RFC 9639), one frame to a lane, straight into crops.

All lanes step through their frames' samples together. Each loop is bounded by the frame's length, and each
load by the frame's bytes, so no input can hang it or make it read out of bounds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbird.shards import codec

FRAME_SAMPLES = tl.constexpr(codec.FRAME_SAMPLES)
MAX_FRAME_BYTES = tl.constexpr(codec.MAX_FRAME_BYTES)
MAX_ORDER = tl.constexpr(8)
WARP = 32


@triton.jit
def _peek(words, bit, end):
    """The 32 bits from `bit` on, or 0 from `end` on. It may read one word past the frame."""
    inside = bit < end
    pointer = words + (bit >> 5)
    high = tl.load(pointer, inside, 0).to(tl.uint32)
    low = tl.load(pointer + 1, inside, 0).to(tl.uint32)
    shift = (bit & 31).to(tl.uint32)
    return (high << shift) | (low >> 1 >> (shift ^ 31))


@triton.jit
def _unsigned(window, width):
    """The top `width` bits, from 0 to 31 of them."""
    return (window >> 1 >> (width ^ 31).to(tl.uint32)).to(tl.int32)


@triton.jit
def _signed(window, width):
    return tl.where(width > 0, window.to(tl.int32) >> ((32 - width) & 31), 0)


@triton.jit
def _leading_zeros(window):
    """Counted up to 24, from a float's exponent: the interpreter has no `clz`."""
    exponent = (window >> 8).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return tl.minimum(150 - exponent, 24)


@triton.jit
def _crc_holds(words, begin, end):
    """FLAC's CRC-16 polynomial is (x + 1)(x^15 + x + 1), so a sound frame is a multiple of both factors."""
    parity = tl.zeros_like(begin).to(tl.uint32)
    remainder = tl.zeros_like(begin).to(tl.uint64)
    longest = tl.max(end - begin)
    done = 0
    while done < longest:
        bit = begin + done
        excess = tl.minimum(tl.maximum(bit + 32 - end, 0), 31).to(tl.uint32)
        word = _peek(words, bit, end) >> excess << excess
        parity ^= word
        remainder = remainder << 32 | word.to(tl.uint64)
        for _ in tl.static_range(3):  # x^15 = x + 1 takes 47 bits to 33, 19 and 15
            high = remainder >> 15
            remainder = (remainder & 0x7FFF) ^ high ^ (high << 1)
        done += 32
    for halving in tl.static_range(5):
        parity ^= parity >> (16 >> halving)
    return (remainder == 0) & ((parity & 1) == 0)


@triton.jit
def _frame_header(words, bit, end, samples):
    """Where the subframe starts, and whether the header describes a mono 16-bit frame of `samples`."""
    header = _peek(words, bit, end)
    size_code = (header >> 12 & 15).to(tl.int32)
    rate_code = (header >> 8 & 15).to(tl.int32)
    bit += 32
    bit += 8 * tl.maximum(_leading_zeros(_peek(words, bit, end) ^ 0xFFFFFFFF), 1)  # the frame's number
    size_bits = tl.where(size_code == 6, 8, tl.where(size_code == 7, 16, 0))
    coded_size = tl.where(size_code == 1, 192, tl.where(size_code < 6, 144 << size_code, 1 << size_code))
    size = tl.where(size_bits > 0, _unsigned(_peek(words, bit, end), size_bits) + 1, coded_size)
    bit += size_bits + tl.where(rate_code == 12, 8, tl.where(rate_code > 12, 16, 0)) + 8
    return bit, (header >> 16 == 0xFFF8) & ((header & 0xFF) == 0x08) & (size == samples)


@triton.jit
def _coefficient(words, first_bit, end, precision, order, is_lpc, TAP: tl.constexpr):
    """The weight of the sample TAP + 1 places back. Fixed predictors use signed binomial coefficients."""
    fixed = order
    for tap in tl.static_range(1, TAP + 1):
        fixed = fixed * (tap - order) // (tap + 1)
    stored = _signed(_peek(words, first_bit + TAP * precision, end), precision)
    return tl.where(order > TAP, tl.where(is_lpc, stored, fixed), 0).to(tl.int64)


@triton.jit
def _partition_header(words, bit, end, parameter_bits):
    """The position after it, the width of a residual's binary part, and whether that is all of it."""
    window = _peek(words, bit, end)
    parameter = _unsigned(window, parameter_bits)
    escaped = parameter == (1 << parameter_bits) - 1
    width = tl.where(escaped, _unsigned(window, parameter_bits + 5) & 31, parameter)
    return bit + parameter_bits + tl.where(escaped, 5, 0), width, escaped


@triton.jit
def _unary(words, bit, end, wanted):
    """How many zeros come before the next one, or 0 in lanes that are not `wanted`."""
    zeros = tl.where(wanted, _leading_zeros(_peek(words, bit, end)), 0)
    unfinished = zeros == 24
    while tl.max(unfinished.to(tl.int32)) > 0:
        more = tl.where(unfinished, _leading_zeros(_peek(words, bit + zeros, end)), 0)
        zeros += more
        unfinished = (more == 24) & (bit + zeros < end)
    return zeros


@triton.jit(do_not_specialize=["word_count", "lanes", "frames", "window"])
def decode_frames(
    all_words,  # [word_count] int32, each holding four bytes with the first on top
    bounds,  # [B, frames + 1] int64 byte offsets
    runs,  # [B, 3] int64: samples in the row's frames, samples before its crop, the crop's length
    pcm,  # [B, window] int16, written
    damaged,  # [B * frames] int8, written
    word_count,
    lanes,
    frames,
    window,
    LANES: tl.constexpr,
):
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    exists = lane < lanes
    row, frame = lane // frames, lane % frames
    samples = tl.load(runs + row * 3, exists, 0).to(tl.int32) - frame * FRAME_SAMPLES
    samples = tl.minimum(tl.maximum(samples, 0), FRAME_SAMPLES)
    place = frame * FRAME_SAMPLES - tl.load(runs + row * 3 + 1, exists, 0).to(tl.int32)
    length = tl.minimum(tl.load(runs + row * 3 + 2, exists, 0).to(tl.int32), window)
    out = pcm + row.to(tl.int64) * window + place

    first_byte = tl.load(bounds + lane + row, exists, 0)
    end_byte = tl.load(bounds + lane + row + 1, exists, 0)
    sound = (first_byte >= 0) & (end_byte > first_byte) & (end_byte - first_byte <= MAX_FRAME_BYTES)
    sound &= (end_byte >> 2) + 1 < word_count
    words = all_words + (first_byte >> 2)
    bit = (first_byte & 3).to(tl.int32) * 8
    end = tl.where(sound, bit + (end_byte - first_byte).to(tl.int32) * 8, 0)
    sound &= _crc_holds(words, bit, end)
    bit, header_fits = _frame_header(words, bit, end, samples)

    subframe = _peek(words, bit, end)
    kind = (subframe >> 25).to(tl.int32)
    is_constant, is_predicted, is_lpc = kind == 0, kind > 1, kind >= 32
    order = tl.where(is_lpc, kind - 31, tl.where(is_predicted, kind - 8, 0))
    wasted = tl.where((subframe >> 24 & 1) == 1, _leading_zeros(subframe << 8) + 1, 0)
    sound &= header_fits & (order >= 0) & (order <= tl.where(is_lpc, MAX_ORDER, 4)) & (wasted < 16)
    order, wasted = tl.where(sound, order, 0), tl.where(sound, wasted, 0)
    depth = 16 - wasted

    # Warm-up, VERBATIM and CONSTANT samples are all stored raw; a constant is read again and again.
    raw_bit = bit + 8 + wasted
    raw_count = tl.where(is_predicted, order, samples)
    raw_stride = tl.where(is_constant, 0, depth)
    bit = raw_bit + tl.where(is_constant, 1, raw_count) * depth

    quantisation = _peek(words, bit, end)
    precision = tl.where(is_lpc, (quantisation >> 28).to(tl.int32) + 1, 0)
    shift = tl.where(is_lpc, (quantisation >> 23 & 31).to(tl.int32), 0)
    sound &= (precision < 16) & (shift < 16)
    bit += tl.where(is_lpc, 9, 0)
    c0 = _coefficient(words, bit, end, precision, order, is_lpc, 0)
    c1 = _coefficient(words, bit, end, precision, order, is_lpc, 1)
    c2 = _coefficient(words, bit, end, precision, order, is_lpc, 2)
    c3 = _coefficient(words, bit, end, precision, order, is_lpc, 3)
    c4 = _coefficient(words, bit, end, precision, order, is_lpc, 4)
    c5 = _coefficient(words, bit, end, precision, order, is_lpc, 5)
    c6 = _coefficient(words, bit, end, precision, order, is_lpc, 6)
    c7 = _coefficient(words, bit, end, precision, order, is_lpc, 7)
    bit += order * precision

    coding = (_peek(words, bit, end) >> 26).to(tl.int32)
    parameter_bits = 4 + (coding >> 4 & 1)
    partition_samples = samples >> (coding & 15)
    partitions_fit = (partition_samples << (coding & 15) == samples) & (partition_samples >= order)
    sound &= ~is_predicted | (partitions_fit & (coding < 32))
    after, width, escaped = _partition_header(words, bit + 6, end, parameter_bits)
    bit = tl.where(is_predicted, after, bit)
    next_partition = tl.where(is_predicted & (partition_samples < samples), partition_samples, -1)

    count = tl.where(sound, samples, 0)
    longest = tl.max(count)
    s0 = tl.zeros_like(lane)
    s1, s2, s3, s4, s5, s6, s7 = s0, s0, s0, s0, s0, s0, s0
    at = 0
    while at < longest:
        live = count > at
        opens = live & (next_partition == at)
        if tl.max(opens.to(tl.int32)) > 0:
            after, next_width, next_escaped = _partition_header(words, bit, end, parameter_bits)
            bit = tl.where(opens, after, bit)
            width = tl.where(opens, next_width, width)
            escaped = tl.where(opens, next_escaped, escaped)
            next_partition += tl.where(opens, partition_samples, 0)

        is_raw = raw_count > at
        is_residual = live & ~is_raw
        is_rice = is_residual & ~escaped
        quotient = _unary(words, bit, end, is_rice)
        bit += quotient + is_rice.to(tl.int32)
        binary = _peek(words, tl.where(is_raw, raw_bit + raw_stride * at, bit), end)
        bit += tl.where(is_residual, width, 0)
        folded = quotient << width | _unsigned(binary, width)
        value = tl.where(is_rice, (folded >> 1) ^ -(folded & 1), _signed(binary, tl.where(is_raw, depth, width)))

        prediction = (c0 * s0 + c1 * s1 + c2 * s2 + c3 * s3 + c4 * s4 + c5 * s5 + c6 * s6 + c7 * s7) >> shift
        sample = tl.where(is_raw, value, value + prediction.to(tl.int32))
        s0, s1, s2, s3, s4, s5, s6, s7 = sample, s0, s1, s2, s3, s4, s5, s6
        tl.store(out + at, (sample << wasted).to(tl.int16), live & (place >= -at) & (place + at < length))
        at += 1

    sound &= (bit + 7) // 8 * 8 + 16 == end
    tl.store(damaged + lane, ((samples > 0) & ~sound).to(tl.int8), exists)


def decode_into(pcm: Tensor, content: Tensor, bounds: Tensor, runs: Tensor) -> Tensor:
    """Fill `pcm`, and return which frames are damaged as [B, frames] bool.

    `content` is uint8 with a length that is a multiple of 4, and at least 8 spare bytes after the last frame.
    """
    rows, frames = bounds.shape[0], bounds.shape[1] - 1
    words = content.view(-1, 4).flip(1).view(torch.int32)
    damaged = torch.empty((rows, frames), dtype=torch.int8, device=pcm.device)
    # On a GPU a block is one warp, so lanes agree without shared memory. The interpreter pays by the block.
    lanes = WARP if pcm.is_cuda else triton.next_power_of_2(rows * frames)
    decode_frames[(triton.cdiv(rows * frames, lanes),)](
        words, bounds, runs, pcm, damaged, len(words), rows * frames, frames, pcm.shape[1], lanes, num_warps=1
    )
    return damaged.bool()
