"""The command line. Each command calls the public function of the same name."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

import fastbird
from fastbird.cli.commands import commands
from fastbird.cli.parameters import Call
from fastbird.errors import FastbirdError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        call = commands.main(argv, "fastbird", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "fastbird"
        _fail(f"{error.format_message().removesuffix('.')}. See `{where} --help`.".replace("?.", "?"))
        return error.exit_code
    return _run(call) if isinstance(call, Call) else call  # --help and --version give their exit status


def _run(call: Call) -> int:
    from fastbird.cli.output import logging_to_stderr, print_result

    is_leader = os.environ.get("RANK", "0") == "0" or call.function == "predict"  # whose ranks have their own results
    try:
        with logging_to_stderr(quiet=not is_leader), _stopping_on_sigterm():
            result = getattr(fastbird, call.function)(**_keywords(call))
        if is_leader and result is not None:
            print_result(result, call.as_json)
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


def _keywords(call: Call) -> dict[str, Any]:
    keywords = dict(call.options)
    if "overrides" in keywords:
        keywords["overrides"] = dict(keywords["overrides"])
    # From Python, these write no file unless they are given a name.
    if call.function == "predict":
        keywords.setdefault("out", "submission.csv" if keywords.get("format") == "kaggle" else "scores.csv")
    # Only here, since a program of the user's own may call it on one rank alone.
    if call.function == "predict" and keywords.get("format") != "kaggle" and "part" not in keywords:
        from fastbird.files.parts import part_in_environment

        keywords["part"] = part_in_environment()
    if call.function in ("detect", "summarize"):
        keywords.setdefault("out", "detections" if call.function == "detect" else "summary")
    return keywords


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
