"""Running the commands of a page of the docs as they stand, but with a tiny network."""

import io
import os
import re
import runpy
import shlex
import subprocess
import tomllib
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from fastbird.cli import main
from tests.helpers import ROOT, TINY, TINY_FLAGS, python

# Bash runs each page, and hands these programs to the test: a process for each command would take minutes.
HANDED_OVER = ["fastbird", "torchrun", "pip", "apt", "python", *(f"tools/{tool.name}" for tool in ROOT.glob("tools/*"))]
HANDING_OVER = """{name}() {{
    printf '%s\\037' "$_FASTBIRD_COMPLETE" {name} "$@" >&2; echo >&2; read -r status; cat .stdout; return "$status"
}}
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shrunk(arguments):
    """With a tiny network for one epoch, in place of what the command asks for."""
    if "probe" in arguments:
        return [*arguments, "--epochs", "1"]
    keys = "|".join(map(re.escape, TINY))
    rest = re.sub(rf"--(arch|epochs|batch-size) \S+|--set '?({keys})=\S+", "", shlex.join(arguments))
    return [*shlex.split(rest), *(flag.replace("epochs=2", "epochs=1") for flag in TINY_FLAGS)]


def carry_out(shrink, program, *arguments):
    """The exit status. Installing and the benchmarks take too long, so what they name is checked."""
    if program == "torchrun":  # as one rank; training/test_world.py has two
        program, *arguments = arguments[arguments.index("-m") + 1 :]
    if program == "fastbird":
        return main(shrink(arguments) if arguments[0] in ("train", "profile") else arguments)
    if program == "python":
        with patch("sys.argv", ["", "--help"]), redirect_stdout(io.StringIO()) as usage, suppress(SystemExit):
            runpy.run_module(arguments[1], run_name="__main__")
        return any(word not in usage.getvalue() for word in arguments if word.startswith("--"))
    if program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        return not set(re.findall(r"[\[,](\w+)", arguments[-1])) <= set(extras)
    return program != "apt" and not os.access(ROOT / program, os.X_OK)


def run_page(page, shrink=shrunk, before=lambda words: None):
    """`before` does what a reader would between the commands."""
    script = "".join(blocks(page, "sh")).replace("1 2 3 4 5", "1 2")
    prelude = "".join(HANDING_OVER.format(name=name) for name in HANDED_OVER)
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(["bash", "-ec", prelude + script], text=True, **pipes) as shell:
        for request in shell.stderr:
            completion, *words = request.split("\037")[:-1]
            if completion:
                printed, status = python("-m", "fastbird", _FASTBIRD_COMPLETE=completion), 0
            else:
                before(words)
                with redirect_stdout(io.StringIO()) as stdout:
                    status = int(carry_out(shrink, *words))
                printed = stdout.getvalue()
            Path(".stdout").write_text(printed)
            print(status, file=shell.stdin, flush=True)
            assert status == 0, words
    assert shell.returncode == 0
