"""The layout of a stored recording: mono, 16 bit, and for FLAC a fixed frame length."""

import struct
from typing import Literal

Codec = Literal["flac", "wav"]

FRAME_SAMPLES = 1024
MAX_FRAME_BYTES = 4096  # twice a frame of raw samples
FULL_SCALE = 32768
FLAC_HEADER_BYTES = 42
WAV_HEADER_BYTES = 44


def flac_header(sample_rate: int, samples: int, md5: bytes = bytes(16)) -> bytes:
    """The marker and STREAMINFO block. Any run of whole frames after it is a decodable file."""
    stream = sample_rate << 44 | 15 << 36 | samples  # 20 bits of rate, 3 of channels - 1, 5 of depth - 1
    return b"fLaC\x80\x00\x00\x22" + struct.pack(">HH6xQ", FRAME_SAMPLES, FRAME_SAMPLES, stream) + md5


def wav_header(sample_rate: int, samples: int) -> bytes:
    pcm_format = struct.pack("<IHHIIHH", 16, 1, 1, sample_rate, 2 * sample_rate, 2, 16)
    data = b"data" + struct.pack("<I", 2 * samples)
    return b"RIFF" + struct.pack("<I", 36 + 2 * samples) + b"WAVEfmt " + pcm_format + data
