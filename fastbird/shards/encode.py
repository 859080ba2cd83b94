"""Turning one source file into the bytes of a tar member. This runs in the worker processes."""

import hashlib
import math
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from fastbird.audio import AudioFile
from fastbird.errors import UnreadableAudioError
from fastbird.shards.codec import FRAME_SAMPLES, FULL_SCALE, Codec, flac_header, wav_header

MAX_HOURS = 8  # frame offsets and WAV sizes have 32 bits
_MAX_SAMPLES = MAX_HOURS * 3600 * 32_000
_QUIET_PEAK = 2.0**-6
_ENCODER_BLOCK = 256 * FRAME_SAMPLES


class Encoded(NamedTuple):
    content: bytes
    frame_offsets: np.ndarray  # [frames + 1] uint32, from the start of `content`; empty for WAV
    samples: int
    gain: float  # stored = source * gain
    audio_hash: str  # MD5 of the stored samples, as FLAC defines it
    checksum: str  # SHA-256 of `content`
    damage: str | None = None


def encode_file(path: Path, sample_rate: int, codec: Codec) -> Encoded | UnreadableAudioError:
    audio, blocks = AudioFile(path, sample_rate), []
    try:
        for block in audio:
            blocks.append(block)
            if audio.samples_read > _MAX_SAMPLES:
                return UnreadableAudioError(f"longer than {MAX_HOURS} hours at 32 kHz; split it")
    except UnreadableAudioError as error:
        return error
    gain = _gain(max(float(np.abs(block).max(initial=0)) for block in blocks))
    pcm = np.concatenate([_quantise(block, gain) for block in blocks])
    return encode_pcm(pcm, sample_rate, codec)._replace(gain=gain, damage=audio.damage)


def encode_pcm(pcm: np.ndarray, sample_rate: int, codec: Codec) -> Encoded:
    """`pcm` is [samples] int16."""
    md5 = hashlib.md5(pcm.data, usedforsecurity=False)
    if codec == "wav":
        content, offsets = wav_header(sample_rate, len(pcm)) + pcm.tobytes(), np.empty(0, np.uint32)
    else:
        pieces = [flac_header(sample_rate, len(pcm), md5.digest()), *_flac_frames(pcm, sample_rate)]
        content, offsets = b"".join(pieces), np.cumsum([len(piece) for piece in pieces], dtype=np.uint32)
    return Encoded(content, offsets, len(pcm), 1.0, md5.hexdigest(), hashlib.sha256(content).hexdigest())


def _gain(peak: float) -> float:
    """1, unless 16 bits would clip the audio or round it away. A power of two is undone exactly."""
    if peak == 0 or _QUIET_PEAK <= peak <= 1:
        return 1.0
    return 2.0 ** min(-math.ceil(math.log2(peak)), 64)


def _quantise(samples: np.ndarray, gain: float) -> np.ndarray:
    return np.rint(samples * np.float32(gain * FULL_SCALE)).clip(max=FULL_SCALE - 1).astype(np.int16)


def _flac_frames(pcm: np.ndarray, sample_rate: int) -> list[bytes]:
    encoder = av.CodecContext.create("flac", "w")
    assert isinstance(encoder, av.AudioCodecContext)
    encoder.sample_rate, encoder.layout, encoder.format = sample_rate, "mono", "s16"
    # Level 5 keeps the predictor's order at 8 or less, which the GPU decoder relies on.
    # With 12-bit coefficients its sums fit 32 bits, which decodes faster at the same size.
    encoder.options = {
        "frame_size": str(FRAME_SAMPLES),
        "compression_level": "5",
        "lpc_coeff_precision": "12",
    }
    frames: list[bytes] = []
    for start in range(0, len(pcm), _ENCODER_BLOCK):
        block = av.AudioFrame.from_ndarray(pcm[None, start : start + _ENCODER_BLOCK], "s16", "mono")
        block.sample_rate, block.pts = sample_rate, start
        frames += map(bytes, encoder.encode(block))
    return frames + [bytes(packet) for packet in encoder.encode(None) if packet.size]
