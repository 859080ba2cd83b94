"""Checking the options of the public functions, from their signatures."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from fastbird.errors import FastbirdError, did_you_mean

F = TypeVar("F", bound=Callable[..., Any])


class UnknownOptionError(FastbirdError, TypeError):
    """A keyword that the function does not have."""


def checks_options(keywords: type | None = None) -> Callable[[F], F]:
    """Enforce the ranges (`Annotated`) and choices (`Literal`) in a function's signature, and name a wrong keyword.

    `keywords` is a dataclass, whose fields the function takes as `**options`. They then show in `help`.
    """

    def decorate(function: F) -> F:
        signature = _spelled_out(inspect.signature(function), keywords)
        adapters = {
            name: TypeAdapter(parameter.annotation)
            for name, parameter in signature.parameters.items()
            if _is_constrained(parameter.annotation)
        }

        @wraps(function)
        def checked(*arguments: Any, **options: Any) -> Any:
            for name, value in options.items():
                if name not in signature.parameters:
                    hint = did_you_mean(name, signature.parameters) or f" See help(fastbird.{function.__name__})."
                    raise UnknownOptionError(f"{function.__name__} has no option named {name}.{hint}")
                if name in adapters:
                    options[name] = _validated(adapters[name], name, value)
            return function(*arguments, **options)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(F, checked)

    return decorate


def _spelled_out(signature: inspect.Signature, keywords: type | None) -> inspect.Signature:
    if keywords is None:
        return signature
    named = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    fields = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in dataclasses.fields(keywords)
    ]
    return signature.replace(parameters=named + fields)


def _is_constrained(annotation: Any) -> bool:
    return any(get_origin(each) in (Annotated, Literal) for each in (annotation, *get_args(annotation)))


def _validated(adapter: TypeAdapter, name: str, value: Any) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        rule = error.errors()[0]["msg"].removeprefix("Input ")
        raise FastbirdError(f"--{name.replace('_', '-')} {rule}, not {value!r}.") from None
