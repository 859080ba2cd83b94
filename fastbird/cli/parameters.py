"""What the commands are made of: their kinds of value, and options whose defaults are their functions'."""

import ast
import tomllib
from collections import Counter
from collections.abc import Callable
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

import fastbird
from fastbird import limits


class Call(NamedTuple):
    function: str
    options: dict[str, Any]
    as_json: bool


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would keep only the last of an option that is given twice."""
        *_, in_order = self.make_parser(ctx).parse_args(list(args))
        for each, times in Counter(in_order).items():
            is_harmless = each.multiple or (isinstance(each, click.Option) and each.is_flag and not each.secondary_opts)
            if times > 1 and not (is_harmless or ctx.resilient_parsing):
                raise click.UsageError(f"{'/'.join(each.opts + each.secondary_opts)} is given twice; keep one", ctx)
        rest = super().parse_args(ctx, args)
        settings = ctx.params.get("overrides") or ()
        for key, value in settings:
            if value != dict(settings)[key] and not ctx.resilient_parsing:
                raise click.UsageError(f"--set {key} is given twice; keep one", ctx)
        return rest

    def invoke(self, ctx: click.Context) -> Call:
        """An option that was not given is left out, so that the function's own default holds."""
        given = {
            name: value
            for name, value in ctx.params.items()
            if ctx.get_parameter_source(name) == ParameterSource.COMMANDLINE
        }
        as_json = given.pop("as_json", False)
        return Call(str(self.name), given, as_json)


class _Option(click.Option):
    def get_help_extra(self, ctx: click.Context) -> Any:
        extra = super().get_help_extra(ctx)
        default = function_defaults(str(ctx.command.name)).get(str(self.name))
        if default not in (None, ()) and not self.is_flag:
            extra["default"] = str(default)
        return extra


def option(*names: str, **settings: Any) -> click.Option:
    return _Option(names, **settings)


@cache
def function_defaults(name: str) -> dict[str, Any]:
    """A public function's literal defaults. They are read from its source, since importing it takes seconds."""
    function = _definition(fastbird.HOMES[name], name)
    defaults = dict(zip((each.arg for each in function.args.kwonlyargs), function.args.kw_defaults, strict=True))
    if function.args.kwarg:
        fields = [each for each in _definition("training.options", "Options").body if isinstance(each, ast.AnnAssign)]
        defaults |= {ast.unparse(field.target): field.value for field in fields}
    return {name: value.value for name, value in defaults.items() if isinstance(value, ast.Constant)}


def _definition(module: str, name: str) -> Any:
    source = Path(fastbird.__file__).parent.joinpath(*module.split(".")).with_suffix(".py").read_bytes()
    return next(node for node in ast.parse(source).body if getattr(node, "name", None) == name)


class _Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError:
            self.fail(f"{value!r} is not {self.name}", param, ctx)


def _fold(text: str) -> int | str | None:
    words = {"none": None, "all": "all"}
    return words[text.lower()] if text.lower() in words else range(limits.FOLDS).index(int(text))


def _number_or_file(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _weights(text: str) -> list[float] | str:
    return text if text == "fit" else [float(part) for part in text.split(",")]


def _override(text: str) -> tuple[str, Any]:
    """The value is TOML, or else plain text."""
    key, value = (part.strip() for part in text.split("=", 1))
    if not key:
        raise ValueError(text)
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


FOLD = _Parsed(f"0..{limits.FOLDS - 1}|none|all", _fold)
DAY = _Parsed("YYYY-MM-DD", date.fromisoformat)
NUMBER_OR_FILE = _Parsed("NUMBER|FILE", _number_or_file)
WEIGHTS = _Parsed("A,B,...|fit", _weights)
OVERRIDE = _Parsed("KEY=VALUE", _override)
