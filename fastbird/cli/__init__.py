"""The command line. Each command calls the public function of the same name."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import fastbird
from fastbird.cli.arguments import build_parser
from fastbird.errors import FastbirdError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    if "overrides" in arguments:
        arguments["overrides"] = dict(arguments["overrides"])
    if command == "predict":
        arguments.setdefault("out", "submission.csv" if arguments.get("format") == "kaggle" else "scores.csv")
    from fastbird.cli.output import logging_to_stderr, print_result

    leads = os.environ.get("RANK", "0") == "0"
    try:
        with logging_to_stderr(quiet=not leads), _stopping_on_sigterm():
            result = getattr(fastbird, command)(**arguments)
        if leads:
            print_result(result, as_json)
    except FastbirdError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    except MemoryError:
        return _fail("Out of memory. Use a smaller input, or a smaller --micro-batch.")
    except KeyboardInterrupt:
        print("Stopped. The same command carries on.", file=sys.stderr)
        return 130
    return 0


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C, so that workers stop and scratch files go."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1
