"""Telling that a file was cut short, which decoders pass over when the cut falls between packets."""

import os
from typing import BinaryIO

_SLACK_SECONDS = 0.2  # encoders' delay and padding
_UNKNOWN_SIZE = 0x7FFF_0000  # streaming writers leave a size near 2 or 4 GiB
_LONGEST_OGG_PAGE = 65_307
_OGG_LAST_PAGE = 4


def ends_early(file: BinaryIO, container: str, missing_seconds: float) -> bool:
    """`missing_seconds` is the length in the header less the length decoded."""
    descriptor = file.fileno()
    size, head = os.fstat(descriptor).st_size, os.pread(descriptor, 10, 0)
    if head.startswith((b"RIFF", b"FORM")):
        declared = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
        return size < declared < _UNKNOWN_SIZE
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
