"""The one reader of users' audio: any common format in, mono float32 blocks at one rate out."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
import soxr

from fastbird import limits
from fastbird.audio.truncation import ends_early, runs_to_its_end
from fastbird.errors import UnreadableAudioError
from fastbird.files.finding import VENDOR_SUFFIXES

_AUDIOMOTH_TRIGGERED = r"(\d{8}_\d{6}(_\d{3})?|^[0-9A-F]{8})T\.WAV$"
# A playlist named .wav would otherwise open other files.
_CONTAINERS = "wav,w64,aiff,flac,ogg,mp3,mov,aac"
_BLOCK_SAMPLES = 1 << 18
_CANCELLED_SHARE = 0.5  # of the power that unrelated channels keep when averaged
_TIMESTAMP_JITTER_SAMPLES = 1000  # Vorbis times wander by a quarter of a block
_LONGEST_GAP_SECONDS = 120
_SHORTEST_SECONDS = 0.005  # recorders leave stubs


@dataclass
class _Clock:
    """How far a stream has come, and how much of it went missing before a frame."""

    has_timestamps: bool  # without them, a loss is reckoned from its bytes
    seconds: float = 0.0
    good_bytes: int = 0
    lost_bytes: int = 0
    _due: float | None = None  # the timestamp that the next frame should have

    def gap_before(self, frame: av.AudioFrame) -> float:
        """Seconds that are missing, or 0."""
        if not self.has_timestamps:
            gap = self.lost_bytes * self.seconds / max(self.good_bytes, 1)
            self.lost_bytes = 0
        elif self._due is None or frame.time is None:
            gap = 0.0
        else:
            gap = frame.time - self._due
        is_jump = abs(gap) * frame.sample_rate > _TIMESTAMP_JITTER_SAMPLES
        if self._due is None or is_jump:
            self._due = frame.time
        return max(gap, 0.0) if is_jump else 0.0

    def advance(self, gap: float, frame: av.AudioFrame) -> None:
        duration = frame.samples / frame.sample_rate
        self.seconds += gap + duration
        if self._due is not None:
            self._due += duration


class AudioFile:
    """Iterate to stream a file. Afterwards `damage` says where it was first damaged, if it was."""

    def __init__(
        self,
        path: Path,
        sample_rate: int,
        channel: int | None = None,
        most_hours: float = limits.HOURS_TO_PREDICT,
        lowest_rate: int = 0,
    ) -> None:
        self.path = path
        self.sample_rate = sample_rate
        self.channel = channel
        self._most_hours = most_hours
        self._lowest_rate = lowest_rate
        self.samples_read = 0
        self.source_rate: int | None = None
        self.damage: str | None = None

    def __iter__(self) -> Iterator[np.ndarray]:
        if self.path.suffix.lower() in VENDOR_SUFFIXES:
            raise UnreadableAudioError("a vendor's format; convert it to WAV with the vendor's tool")
        if re.search(_AUDIOMOTH_TRIGGERED, self.path.name, re.IGNORECASE):
            raise UnreadableAudioError(
                "a triggered AudioMoth file, whose quiet stretches are cut out; "
                "expand it with the AudioMoth Configuration App"
            )
        try:
            with self.path.open("rb") as file:
                for block in self._resampled(file):
                    self.samples_read += len(block)
                    self._require_short(self.samples_read / self.sample_rate)
                    yield block
        except (av.FFmpegError, OSError) as error:
            raise UnreadableAudioError(f"not readable as audio ({error.strerror})") from error
        if not self.samples_read:
            raise UnreadableAudioError("holds no audio")
        if self.samples_read < _SHORTEST_SECONDS * self.sample_rate:
            raise UnreadableAudioError("holds no audio but a few samples")

    def read(self) -> np.ndarray:
        return np.concatenate(list(self))

    def _require_short(self, seconds: float) -> None:
        if seconds > 3600 * self._most_hours:
            raise UnreadableAudioError(f"longer than {self._most_hours:.3g} hours; split it")

    def _resampled(self, file: BinaryIO) -> Iterator[np.ndarray]:
        # The rate and the channels can change in mid-file.
        for (rate, _, channels), frames in groupby(self._frames(file), _frame_shape):
            if rate not in limits.SOURCE_RATES:
                raise UnreadableAudioError(f"claims a sample rate of {rate} Hz")
            if rate < self._lowest_rate:
                raise UnreadableAudioError(
                    f"its sample rate of {rate} Hz is too low for this model, which needs {self._lowest_rate} Hz; "
                    f"for such audio, train one with --set frontend.f_max={rate // 2}"
                )
            self.source_rate = min(rate, self.source_rate or rate)
            if channels > limits.CHANNELS:
                raise UnreadableAudioError(f"has {channels} channels, more than {limits.CHANNELS}; split it")
            blocks = (self._mono(block) for block in _blocks(frames))
            yield from blocks if rate == self.sample_rate else resampled(blocks, rate, self.sample_rate)

    def _frames(self, file: BinaryIO) -> Iterator[av.AudioFrame]:
        if not os.fstat(file.fileno()).st_size:
            return
        if os.pread(file.fileno(), 4, 0) == b"RIFX":  # FFmpeg would take its bytes in the wrong order
            raise UnreadableAudioError("a big-endian WAV; convert it, as in `sox in.wav -L out.wav`")
        with _opened(file) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                return
            stream = container.streams.audio[0]
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
            stream.codec_context.thread_count = 1
            if container.format.name in ("wav", "w64", "aiff", "flac"):  # the others may only estimate
                self._require_short(_declared_seconds(container))
            yield from self._in_time(container, stream, file)

    def _in_time(
        self, container: av.container.InputContainer, stream: av.AudioStream, file: BinaryIO
    ) -> Iterator[av.AudioFrame]:
        """The frames, with silence for what is lost, so that what follows keeps its time."""
        clock = _Clock(has_timestamps=container.format.name not in ("mp3", "aac"))
        try:
            for packet in container.demux(stream):
                for frame in self._decode(packet, clock, file):
                    gap = clock.gap_before(frame)
                    if gap:
                        self._note_damage(clock.seconds)
                        if gap > _LONGEST_GAP_SECONDS:
                            return
                        yield _silence(frame, round(gap * frame.sample_rate))
                    clock.advance(gap, frame)
                    yield frame
        except av.FFmpegError:
            self._note_damage(clock.seconds)
        if ends_early(file, container.format.name, _declared_seconds(container) - clock.seconds):
            self._note_damage(clock.seconds)

    def _decode(self, packet: av.Packet, clock: _Clock, file: BinaryIO) -> Iterator[av.AudioFrame]:
        """A packet's frames. A damaged one has none, and is noted."""
        try:
            frames: list[Any] = packet.decode()
        except av.FFmpegError:
            is_tag = bytes(packet).lstrip(b"\0").startswith((b"ID3", b"TAG", b"APETAGEX"))  # between joined MP3s
            if not is_tag:
                self._note_damage(clock.seconds)
                clock.lost_bytes += packet.size
            return
        if packet.is_corrupt and not runs_to_its_end(file):
            self._note_damage(clock.seconds)
        yield from frames
        clock.good_bytes += packet.size

    def _note_damage(self, seconds: float) -> None:
        self.damage = self.damage or f"damaged or cut short at {seconds:.1f} s"

    def _mono(self, block: np.ndarray) -> np.ndarray:
        """[channels, samples] to [samples]."""
        if not np.isfinite(block).all():
            raise UnreadableAudioError("holds samples that are NaN or infinite")
        if self.channel is not None:
            if self.channel > len(block):
                raise UnreadableAudioError(f"has no channel {self.channel}, only {len(block)}")
            return np.ascontiguousarray(block[self.channel - 1])
        if len(block) == 1:
            return block[0]
        mean = block.mean(axis=0)
        powers = np.square(block).sum(axis=1)
        # Channels wired in opposite phase would average to silence.
        cancelled = np.square(mean).sum() < _CANCELLED_SHARE * powers.mean() / len(block)
        return np.ascontiguousarray(block[powers.argmax()]) if cancelled else mean


def resampled(blocks: Iterator[np.ndarray], source_rate: int, sample_rate: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(source_rate, sample_rate, 1, dtype="float32")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def expected_seconds(path: Path) -> float:
    """A file's length from its header, for forecasts only: it may be an estimate, or 0."""
    try:
        with path.open("rb") as file, _opened(file) as container:
            return _declared_seconds(container)
    except (av.FFmpegError, OSError):
        return 0.0


def _opened(file: BinaryIO) -> av.container.InputContainer:
    options = {"format_whitelist": _CONTAINERS} | ({"ignore_length": "1"} if runs_to_its_end(file) else {})
    return av.open(file, "r", container_options=options)


def _declared_seconds(container: av.container.InputContainer) -> float:
    return (container.duration or 0) / av.time_base


def _silence(like: av.AudioFrame, samples: int) -> av.AudioFrame:
    frame = av.AudioFrame(like.format.name, like.layout.name, samples)
    frame.sample_rate = like.sample_rate
    frame.time_base = like.time_base
    for plane in frame.planes:
        plane.update(bytes(plane.buffer_size))
    return frame


def _frame_shape(frame: av.AudioFrame) -> tuple[int, str, int]:
    return frame.sample_rate, frame.format.name, frame.layout.nb_channels


def _blocks(frames: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
    """Gather small frames in C, and yield float32 [channels, samples]."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        queue.write(frame)
        while (block := queue.read(_BLOCK_SAMPLES)) is not None:
            yield _to_float(block)
    if (block := queue.read()) is not None:
        yield _to_float(block)


def _to_float(frame: av.AudioFrame) -> np.ndarray:
    raw = frame.to_ndarray()
    if not frame.format.is_planar:
        raw = raw.reshape(-1, frame.layout.nb_channels).T
    samples = raw.astype(np.float32, order="C", copy=False)
    if raw.dtype.kind == "f":
        return samples
    full_scale = 2.0 ** (8 * raw.itemsize - 1)
    return samples / full_scale - (raw.dtype.kind == "u")
