"""A FLAC frame writer that draws every choice at random, to reach forms that encoders rarely emit."""

import numpy as np

FIXED = [[], [1], [2, -1], [3, -3, 1], [4, -6, 4, -1]]


def bits(value, width):
    return format(int(value) & ((1 << width) - 1), f"0{width}b") if width else ""


def to_bytes(text):
    text += "0" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8, "big")


def crc(content, polynomial, width):
    value = 0
    for byte in content:
        value ^= byte << (width - 8)
        for _ in range(8):
            value = (value << 1 ^ (polynomial if value >> (width - 1) else 0)) & ((1 << width) - 1)
    return value.to_bytes(width // 8, "big")


def sealed(body):
    return body + crc(body, 0x8005, 16)


def residual_bits(residuals, size, order, random):
    partition_order = random.choice([p for p in range(7) if size % (1 << p) == 0 and size >> p >= order])
    parameter_bits = random.choice([4, 5])
    text = bits(parameter_bits - 4, 2) + bits(partition_order, 4)
    for part in np.split(residuals, np.arange(1, 1 << partition_order) * (size >> partition_order) - order):
        folded = np.where(part < 0, -2 * part - 1, 2 * part)
        widest = int(folded.max(initial=0)).bit_length()
        # Up to 7 bits too few, which gives unary runs of over a hundred zeros.
        parameter = max(0, widest + random.integers(-7, 3))
        if random.random() < 0.3 or parameter >= (1 << parameter_bits) - 1:
            text += "1" * parameter_bits + bits(widest, 5) + "".join(bits(value, widest) for value in part)
        else:
            text += bits(parameter, parameter_bits)
            text += "".join("0" * (value >> parameter) + "1" + bits(value, parameter) for value in folded)
    return text


def random_frame(random, size):
    """A legal frame of `size` samples, and those samples."""
    wasted = random.choice([0, 0, 1, 7, 15])
    depth = 16 - wasted
    limit = 1 << random.integers(0, depth)
    samples = random.integers(-limit, limit, size)
    kind = random.choice(["constant", "verbatim", "fixed", "fixed", "lpc", "lpc", "lpc"] if size > 8 else ["verbatim"])
    if kind == "constant":
        samples[:] = samples[0]
        code, body = 0, bits(samples[0], depth)
    elif kind == "verbatim":
        code, body = 1, "".join(bits(sample, depth) for sample in samples)
    else:
        if kind == "fixed":
            weights, shift, stored = FIXED[random.integers(5)], 0, ""
        else:
            precision = random.integers(2, 16)
            weights = random.integers(-(1 << precision - 1), 1 << precision - 1, random.integers(1, 9))
            shift = random.integers(max(0, precision - 4), 16)
            stored = bits(precision - 1, 4) + bits(shift, 5) + "".join(bits(weight, precision) for weight in weights)
        order = len(weights)
        code = 8 + order if kind == "fixed" else 31 + order
        predicted = np.convolve(samples, [0, *weights])[order:size] >> shift
        body = "".join(bits(sample, depth) for sample in samples[:order]) + stored
        body += residual_bits(samples[order:] - predicted, size, order, random)

    size_code = {192: 1, 576: 2, 256: 8, 512: 9, 1024: 10}.get(size, 6 if size <= 256 else 7)
    rate_code, rate = [(8, ""), (0, ""), (12, bits(32, 8)), (13, bits(32000, 16)), (14, bits(3200, 16))][
        random.integers(5)
    ]
    header = to_bytes(bits(0xFFF8, 16) + bits(size_code, 4) + bits(rate_code, 4) + bits(8, 8))
    header += chr(random.choice([0, 200, 5000, 900_000])).encode()  # frame numbers are coded as UTF-8 is
    if extra := bits(size - 1, {6: 8, 7: 16}.get(size_code, 0)) + rate:
        header += to_bytes(extra)
    subframe = bits(code, 7) + ("1" + "0" * (wasted - 1) + "1" if wasted else "0") + body
    return sealed(header + crc(header, 0x07, 8) + to_bytes(subframe)), (samples << wasted).astype(np.int16)
