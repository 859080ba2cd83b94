"""Errors that a user can act on, and the wording that they share."""

import difflib
import logging
from collections.abc import Iterable


class FastbirdError(Exception):
    """A problem with the input or the set-up. The message names the cause and the remedy."""


class UnreadableAudioError(FastbirdError):
    """One audio file cannot be used; commands skip it unless they are strict."""


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def report_problem(file: str, problem: str, strict: bool) -> None:
    """Name a file that cannot be used whole."""
    if strict:
        raise FastbirdError(f"{file}: {problem}. Fix or remove it, or leave out --strict.")
    logging.getLogger(__name__).warning("%s: %s", file, problem)


def last_line(error: BaseException) -> str:
    """OpenVINO's errors end with their reason."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]
