"""Telling that a file was cut short, which decoders pass over when the cut falls between packets."""

import os
from typing import BinaryIO

_SLACK_SECONDS = 0.2  # encoders' delay and padding
_SLACK_BYTES = 1 << 15  # padding to a card's cluster
_TAGS = (b"ID3", b"id3 ", b"APETAGEX", b"LIST", b"guan", b"iXML")
_NEAR = 1 << 16
_LONGEST_OGG_PAGE = 65_307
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
    size, head = os.fstat(descriptor).st_size, os.pread(descriptor, 8, 0)
    end = 8 + int.from_bytes(head[4:], "little")
    if not head.startswith(b"RIFF") or decoded_bytes > end or size - end < _SLACK_BYTES:
        return False
    rest = os.pread(descriptor, _SLACK_BYTES, end).lstrip(b"\0")
    return bool(rest) and not rest.startswith(_TAGS)


def ends_early(file: BinaryIO, container: str, missing_seconds: float) -> bool:
    """`missing_seconds` is the length in the header less the length decoded."""
    descriptor = file.fileno()
    size, head = os.fstat(descriptor).st_size, os.pread(descriptor, 10, 0)
    if head.startswith((b"RIFF", b"FORM")):
        declared = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
        return size < declared and not _is_placeholder(declared)
    if container == "ogg":
        tail = os.pread(descriptor, _LONGEST_OGG_PAGE, max(0, size - _LONGEST_OGG_PAGE))
        page = tail[tail.rfind(b"OggS\0") :]
        if len(page) < 27:
            return True
        return not page[5] & _OGG_LAST_PAGE or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if container == "mp3":  # its length is a guess, unless the first frame counts the others
        tag = 10 + sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])) if head[:3] == b"ID3" else 0
        first_frame = os.pread(descriptor, 64, tag)
        return missing_seconds > _SLACK_SECONDS and any(mark in first_frame for mark in (b"Xing", b"Info", b"VBRI"))
    return container != "aac" and missing_seconds > _SLACK_SECONDS
