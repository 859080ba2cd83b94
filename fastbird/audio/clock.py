"""What the recorder's clock showed when a file began: from GUANO, AudioMoth's comment, or the file's name."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path, PurePosixPath

from fastbird.audio.truncation import riff_chunks

_HEADER_BYTES = 4096
_LONGEST_GUANO = 1 << 20
_AUDIOMOTH = re.compile(
    rb"Recorded at (\d\d:\d\d:\d\d)(\.\d+)? (\d\d)/(\d\d)/(\d{4}) \(UTC(?:([+-])(\d\d?)(?::(\d\d?))?)?\)"
)
# AudioMoth and Song Meter write 20240501_050000. Swift and Frontier Labs may add an offset: 20240501T050000+1000.
_STAMP = re.compile(
    r"(?<!\d)(\d{8})[_T$-](\d{6})(?!\d)(\.\d+)?(?:[_(]?(Z(?![A-Za-z])|[+-](?:0\d|1[0-4])(?:00|30|45)(?!\d)))?"
)
_HEX_NAME = re.compile(r"5[89A-F][0-9A-F]{6}")  # AudioMoth's until 2020: seconds since 1970, in UTC
_CLIP = re.compile(r"_([\d.]+)s_[\d.]+s$")  # a review clip's place in the recording that it is named after


def clock_of(path: Path) -> str | None:
    """In ISO 8601, with an offset only where the recorder wrote one."""
    with suppress(OSError), path.open("rb") as file:
        if stated := _from_guano(file.fileno()) or _from_comment(file.read(_HEADER_BYTES)):
            return _unless_unset(stated)
    return clock_in_name(path.name)


def clock_in_name(file: str) -> str | None:
    stem = PurePosixPath(file).stem
    with suppress(ValueError):
        if stamp := _STAMP.search(stem):
            day, time, fraction, offset = stamp.groups("")
            into = float(clip[1]) if (clip := _CLIP.search(stem)) else 0
            return _unless_unset(datetime.fromisoformat(f"{day}T{time}{fraction}{offset}") + timedelta(seconds=into))
        if _HEX_NAME.fullmatch(stem) and not stem.isdecimal():
            return _unless_unset(datetime.fromtimestamp(int(stem, 16), UTC))
    return None


def _from_guano(descriptor: int) -> datetime | None:
    for kind, offset, size in riff_chunks(descriptor):
        if kind == b"guan":
            import guano

            text = os.pread(descriptor, min(size, _LONGEST_GUANO), offset).decode(errors="replace")
            # Only this line, since the library gives up on any that it cannot parse.
            if stamp := re.search(r"(?m)^\s*Timestamp\s*:(.*\d:\d.*)", text):
                # The library also takes one-digit offsets, and Python any fraction of a second.
                for parse in (datetime.fromisoformat, guano.parse_timestamp):
                    with suppress(ValueError):
                        clock = parse(stamp[1].strip(" \r\0"))
                        clock.utcoffset()  # which fails if there is no such offset
                        return clock
    return None


def _from_comment(header: bytes) -> datetime | None:
    if not (comment := _AUDIOMOTH.search(header)):
        return None
    time, fraction, day, month, year, sign, hours, minutes = (part.decode() for part in comment.groups(b""))
    offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
    with suppress(ValueError):
        zone = timezone(-offset if sign == "-" else offset)
        return datetime.fromisoformat(f"{year}-{month}-{day}T{time}{fraction}").replace(tzinfo=zone)
    return None


def _unless_unset(clock: datetime) -> str | None:
    """A clock that was never set, or lost power, counts on from 1970 or from 2000."""
    is_unset = clock.year <= 1970 or clock.year >= 2100 or (clock.year, clock.month) == (2000, 1)
    return None if is_unset else clock.isoformat()
