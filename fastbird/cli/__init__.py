"""The command line. Each command calls the public function of the same name."""

import os
import sys
from collections.abc import Sequence

import fastbird
from fastbird.cli.arguments import build_parser
from fastbird.errors import FastbirdError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    if "overrides" in arguments:
        arguments["overrides"] = dict(arguments["overrides"])
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from fastbird.cli.output import logging_to_stderr, print_figures

    leads = os.environ.get("RANK", "0") == "0"
    try:
        with logging_to_stderr(quiet=not leads):
            result = getattr(fastbird, command)(**arguments)
        if leads:
            print_figures(result.summary(), as_json)
    except FastbirdError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(
            f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
        )
    except KeyboardInterrupt:
        print("Stopped. The same command carries on.", file=sys.stderr)
        return 130
    return 0


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1
