"""Telling that a file was cut short, which decoders pass over when the cut falls between packets."""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_SLACK_SECONDS = 0.2  # encoders' delay and padding
_SLACK_BYTES = 16
_MOST_CHUNKS = 1000
_TAGS = (b"ID3", b"id3 ", b"APETAGEX", b"TAG", b"LIST", b"guan", b"iXML")
_NEAR = 1 << 16
_LONGEST_OGG_PAGE = 65_307
_OGG_HEADER_BYTES = 27
_OGG_LAST_PAGE = 4


class _Samples(NamedTuple):
    """Where a WAV's header says that its samples lie."""

    offset: int
    size: int


def riff_chunks(descriptor: int) -> Iterator[tuple[bytes, int, int]]:
    """A WAV's chunks, each as its kind, and its content's offset and size. Another file has none."""
    head = os.pread(descriptor, 36, 0)
    offset = 12
    for _ in range(_MOST_CHUNKS if head.startswith((b"RIFF", b"RF64")) else 0):
        if offset >= 2**63 or len(chunk := os.pread(descriptor, 8, offset)) < 8:
            return
        is_large = chunk[:4] == b"data" and head[12:16] == b"ds64"
        size = int.from_bytes(head[28:] if is_large else chunk[4:], "little")
        yield chunk[:4], offset + 8, size
        offset += 8 + size + size % 2


def _wav_samples(descriptor: int) -> _Samples | None:
    return next((_Samples(offset, size) for kind, offset, size in riff_chunks(descriptor) if kind == b"data"), None)


def runs_to_its_end(file: BinaryIO) -> bool:
    """Whether a WAV's samples end with the file, whatever its header says.

    Streaming writers leave no size. A recorder that loses power leaves a stale one. Some writers count the header in.
    """
    descriptor = file.fileno()
    if not (samples := _wav_samples(descriptor)):
        return False
    if not samples.size or _is_placeholder(samples.size):
        return True
    end = samples.offset + samples.size
    beyond = os.fstat(descriptor).st_size - end
    if beyond < 0:
        return -beyond in (samples.offset, samples.offset - 8)
    return beyond > _SLACK_BYTES and _holds_samples(descriptor, end, beyond)


def _is_placeholder(size: int) -> bool:
    """Streaming writers leave a size near 2 or 4 GiB."""
    return min(abs(size - 2**31), 2**32 - size) <= _NEAR


def _holds_samples(descriptor: int, offset: int, size: int) -> bool:
    """Whether the rest of a file is anything but further chunks, a tag, or padding to a card's cluster."""
    head = os.pread(descriptor, _NEAR, offset).lstrip(b"\0")
    is_chunk = re.match(rb"[A-Za-z_][\w ]{3}", head) and int.from_bytes(head[4:8], "little") <= size
    if is_chunk or head.startswith(_TAGS):
        return False
    blocks = (os.pread(descriptor, _NEAR, start) for start in range(offset, offset + size, _NEAR))
    return any(block.strip(b"\0\xff") for block in blocks)


def ends_early(file: BinaryIO, container: str, missing_seconds: float) -> bool:
    """Whether the file stops short of its own end. `missing_seconds` is the header's length less the decoded one."""
    descriptor = file.fileno()
    size = os.fstat(descriptor).st_size
    head = os.pread(descriptor, 10, 0)
    if head.startswith((b"RIFF", b"FORM")):
        declared = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
        samples = _wav_samples(descriptor)
        if samples:
            return size < samples.offset + samples.size and not runs_to_its_end(file)
        return size < declared and not _is_placeholder(declared)
    if container == "ogg":
        return not _ends_with_last_ogg_page(descriptor, size)
    if container == "mp3":  # its length is a guess, unless the first frame counts the others
        first_frame = os.pread(descriptor, 64, _id3_bytes(head))
        return missing_seconds > _SLACK_SECONDS and any(mark in first_frame for mark in (b"Xing", b"Info", b"VBRI"))
    return container != "aac" and missing_seconds > _SLACK_SECONDS


def _ends_with_last_ogg_page(descriptor: int, size: int) -> bool:
    """A page's 27-byte header has its flags in byte 5, and in byte 26 how many segment sizes follow."""
    tail = os.pread(descriptor, _LONGEST_OGG_PAGE, max(0, size - _LONGEST_OGG_PAGE))
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER_BYTES:
        return False
    body_from = _OGG_HEADER_BYTES + page[26]
    body_bytes = sum(page[_OGG_HEADER_BYTES:body_from])
    return bool(page[5] & _OGG_LAST_PAGE) and len(page) >= body_from + body_bytes


def _id3_bytes(head: bytes) -> int:
    """The length of an ID3v2 tag at the file's start. Bytes 6 to 9 of its header give 7 bits of the size each."""
    if not head.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=False))
