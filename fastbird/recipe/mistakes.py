"""Explaining a mistake in a recipe: its key, the valid choices, and the nearest one."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError

from fastbird.errors import did_you_mean
from fastbird.recipe.schema import Recipe


def explain(error: ValidationError) -> str:
    first = error.errors()[0]
    path = [part for part in first["loc"] if isinstance(part, str)]
    key, model, annotation = _follow(path)
    if first["type"] == "extra_forbidden":
        parent, _, last = key.rpartition(".")
        near = did_you_mean(last, model.model_fields).replace("mean ", f"mean {parent}." if parent else "mean ")
        return f"The recipe has no key {key}. {parent or 'It'} takes: {', '.join(model.model_fields)}.{near}"
    if first["type"] in ("union_tag_invalid", "union_tag_not_found"):
        given = first["input"].get("kind")
        return _wrong_choice(f"{key}.kind", given, [kind for each in _models(annotation) for kind in _kinds(each)])
    if first["type"] == "literal_error" and get_origin(annotation) is Literal:
        return _wrong_choice(key, first["input"], get_args(annotation))
    found = "" if isinstance(first["input"], dict) else f"; found {first['input']!r}"
    return f"In the recipe, {key + ': ' if key else ''}{first['msg'].removeprefix('Value error, ')}{found}."


def _wrong_choice(key: str, given: object, choices: Sequence[str]) -> str:
    found = "it is missing" if given is None else f"found {given!r}"
    return f"In the recipe, {key} must be one of {', '.join(choices)}; {found}.{did_you_mean(str(given), choices)}"


def _follow(path: Sequence[str]) -> tuple[str, type[BaseModel], Any]:
    """The key as `--set` spells it, the table that holds it, and its type."""
    model: type[BaseModel] = Recipe
    annotation: Any = Recipe
    key = []
    for name in path:
        options = list(_models(annotation))
        if tagged := [each for each in options if len(options) > 1 and name in _kinds(each)]:
            key += [name] if get_origin(annotation) is tuple else []  # only a list's entries go by their kind
            annotation = tagged[0]
        elif options:
            model = options[0]
            annotation = model.model_fields[name].annotation if name in model.model_fields else None
            key.append(name)
    return ".".join(key), model, annotation


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)


def _kinds(model: type[BaseModel]) -> tuple[str, ...]:
    return get_args(model.model_fields["kind"].annotation) if "kind" in model.model_fields else ()
