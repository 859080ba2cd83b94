"""Turning one source file into the bytes of a tar member. This runs in the worker processes."""

import hashlib
import io
import math
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from fastbird import limits
from fastbird.audio.reader import AudioFile
from fastbird.errors import UnreadableAudioError
from fastbird.shards.codec import FRAME_SAMPLES, FULL_SCALE, Codec, flac_header, wav_header

_QUIET_PEAK = 2.0**-6
_BLOCK_SAMPLES = 256 * FRAME_SAMPLES
_SPOOL_BYTES = 1 << 28  # 35 minutes; longer audio waits on disk


class Encoded(NamedTuple):
    content: bytes
    frame_offsets: np.ndarray  # [frames + 1] uint32, from the start of `content`; empty for WAV
    samples: int
    audio_hash: str  # MD5 of the stored samples, as FLAC defines it
    checksum: str  # SHA-256 of `content`
    gain: float = 1.0  # stored = source * gain
    damage: str | None = None
    source_rate: int | None = None


def encode_file(
    path: Path, sample_rate: int, codec: Codec, max_seconds: float | None = None
) -> Encoded | UnreadableAudioError:
    try:
        with _as_pcm(path, sample_rate, max_seconds) as (pcm, gain, audio):
            encoded = encode_pcm(pcm, sample_rate, codec)
    except UnreadableAudioError as error:
        return error
    return encoded._replace(gain=gain, damage=audio.damage, source_rate=audio.source_rate)


def audio_hash(path: Path, sample_rate: int, max_seconds: float | None = None) -> str | None:
    """The hash that a file would have in a shard set, or None if it cannot be read."""
    md5 = hashlib.md5(usedforsecurity=False)
    try:
        with _as_pcm(path, sample_rate, max_seconds) as (pcm, _, _):
            for block in pcm:
                md5.update(block.data)
    except UnreadableAudioError:
        return None
    return md5.hexdigest()


@contextmanager
def _as_pcm(
    path: Path, sample_rate: int, max_seconds: float | None = None
) -> Iterator[tuple[Iterator[np.ndarray], float, AudioFile]]:
    """A file as blocks of int16, with their gain. That is known only once all is decoded."""
    audio = AudioFile(path, sample_rate, most_hours=limits.SAMPLES_TO_SHARD / sample_rate / 3600)
    wanted = round(max_seconds * sample_rate) if max_seconds else sys.maxsize
    peak = 0.0
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as decoded:
        for whole_block in audio:
            block = whole_block[:wanted]
            peak = max(peak, float(np.abs(block).max(initial=0)))
            decoded.write(block.data)
            if not (wanted := wanted - len(block)):
                break
        decoded.seek(0)
        gain = _gain(peak)
        blocks = iter(lambda: decoded.read(4 * _BLOCK_SAMPLES), b"")
        yield (_quantise(np.frombuffer(block, np.float32), gain) for block in blocks), gain, audio


def encode_pcm(blocks: Iterable[np.ndarray], sample_rate: int, codec: Codec) -> Encoded:
    """One FLAC or WAV member, from blocks of int16."""
    encoder = _flac_encoder(sample_rate) if codec == "flac" else None
    md5 = hashlib.md5(usedforsecurity=False)
    content = io.BytesIO()
    samples = 0
    sizes = [content.write(flac_header(sample_rate, 0) if encoder else wav_header(sample_rate, 0))]
    for pcm in blocks:
        md5.update(pcm.data)
        if encoder:
            frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
            frame.sample_rate = sample_rate
            frame.pts = samples
            sizes += map(content.write, encoder.encode(frame))
        else:
            content.write(pcm.data)
        samples += len(pcm)
    if encoder:
        sizes += [content.write(packet) for packet in encoder.encode(None) if packet.size]
    content.seek(0)
    content.write(flac_header(sample_rate, samples, md5.digest()) if encoder else wav_header(sample_rate, samples))
    member = content.getvalue()
    offsets = np.cumsum(sizes if encoder else [], dtype=np.uint32)
    return Encoded(member, offsets, samples, md5.hexdigest(), hashlib.sha256(member).hexdigest())


def _gain(peak: float) -> float:
    """The gain to store with: 1, unless 16 bits would clip the audio or round it away. Then it is a power of two."""
    if peak == 0 or _QUIET_PEAK <= peak <= 1:
        return 1.0
    return 2.0 ** min(-math.ceil(math.log2(peak)), 64)


def _quantise(samples: np.ndarray, gain: float) -> np.ndarray:
    return np.rint(samples * np.float32(gain * FULL_SCALE)).clip(max=FULL_SCALE - 1).astype(np.int16)


def _flac_encoder(sample_rate: int) -> av.AudioCodecContext:
    encoder = av.CodecContext.create("flac", "w")
    assert isinstance(encoder, av.AudioCodecContext)
    encoder.sample_rate = sample_rate
    encoder.layout = "mono"
    encoder.format = "s16"
    # Level 5 keeps the predictor's order at 8 or less, which the GPU decoder relies on.
    # With 12-bit coefficients its sums fit 32 bits, which decodes faster at the same size.
    encoder.options = {"frame_size": str(FRAME_SAMPLES), "compression_level": "5", "lpc_coeff_precision": "12"}
    return encoder
