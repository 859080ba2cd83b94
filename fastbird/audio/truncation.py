"""Telling that a file was cut short, which decoders pass over when the cut falls between packets."""

import os
from typing import BinaryIO

_SLACK_SECONDS = 0.2  # encoders' delay and padding
_SLACK_BYTES = 1 << 15  # padding to a card's cluster
_TAGS = (b"ID3", b"id3 ", b"APETAGEX", b"LIST", b"guan", b"iXML")
_NEAR = 1 << 16
_LONGEST_OGG_PAGE = 65_307
_OGG_HEADER_BYTES = 27
_OGG_LAST_PAGE = 4


def is_open_ended(file: BinaryIO) -> bool:
    """A WAV whose header gives no size ends with the file, so a short last packet is no damage."""
    head = os.pread(file.fileno(), _NEAR, 0)
    size = int.from_bytes(head.partition(b"data")[2][:4], "little")
    return head.startswith(b"RIFF") and b"data" in head and (not size or _is_placeholder(size))


def _is_placeholder(size: int) -> bool:
    """Streaming writers leave a size near 2 or 4 GiB."""
    return min(abs(size - 2**31), 2**32 - size) <= _NEAR


def has_stale_header(file: BinaryIO, decoded_bytes: int) -> bool:
    """A recorder that loses power leaves a WAV's size as last updated, and the audio after that is not read."""
    descriptor = file.fileno()
    size = os.fstat(descriptor).st_size
    head = os.pread(descriptor, 8, 0)
    end = 8 + int.from_bytes(head[4:], "little")
    if not head.startswith(b"RIFF") or decoded_bytes > end or size - end < _SLACK_BYTES:
        return False
    rest = os.pread(descriptor, _SLACK_BYTES, end).lstrip(b"\0")
    return bool(rest) and not rest.startswith(_TAGS)


def ends_early(file: BinaryIO, container: str, missing_seconds: float) -> bool:
    """Whether the file stops short of its own end. `missing_seconds` is the header's length less the decoded one."""
    descriptor = file.fileno()
    size = os.fstat(descriptor).st_size
    head = os.pread(descriptor, 10, 0)
    if head.startswith((b"RIFF", b"FORM")):
        declared = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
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
