"""Loading a recipe: its `extends` parents, then overrides, then validation, which explains any mistake."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError

from fastbird.errors import FastbirdError, did_you_mean
from fastbird.files.folders import PathLike
from fastbird.options import checks_options
from fastbird.recipe.schema import Recipe
from fastbird.recipe.spec import kinds_in, kinds_of, specs_in

_BUILTIN = Path(__file__).parent / "builtin"
_LISTS = ("waveform", "spectrogram", "loss", "postprocess")


def builtin_names() -> list[str]:
    return sorted(path.stem for path in _BUILTIN.glob("*.toml"))


@checks_options()
def recipes(name: PathLike | None = None, *, overrides: Mapping[str, Any] | None = None) -> dict[str, str] | Recipe:
    """Each built-in recipe's purpose by name; or the named recipe, with its parents and overrides applied."""
    if name is not None:
        return load_recipe(name, overrides)
    first_lines = {name: (_BUILTIN / f"{name}.toml").read_text().partition("\n")[0] for name in builtin_names()}
    return {name: line.removeprefix("# ") for name, line in first_lines.items()}


def load_recipe(recipe: PathLike | Recipe = "sumix", overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A built-in recipe by name, a TOML file or a `Recipe`, with overrides such as `{"update.lr": 3e-4}`.

    An entry of a list is addressed by its kind: `waveform.sumix.p`. One that is absent is added, and
    `False` or "none" switches an entry or an optional key off.
    """
    values = recipe.model_dump(mode="json") if isinstance(recipe, Recipe) else _resolve(str(recipe))
    for key, value in (overrides or {}).items():
        _assign(values, key, value)
    try:
        # As JSON, so that strict mode takes lists for tuples.
        return Recipe.model_validate_json(json.dumps(values, default=str))
    except ValidationError as error:
        raise FastbirdError(explain(error)) from None


def flatten(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested values under the dotted keys that overrides use."""
    if isinstance(values, list) and values and all(isinstance(entry, dict) for entry in values):
        values = {entry.get("kind", place): entry for place, entry in enumerate(values)}
    if not isinstance(values, dict):
        return {prefix.removesuffix("."): values}
    return {key: leaf for name, value in values.items() for key, leaf in flatten(value, f"{prefix}{name}.").items()}


def differences(stored: BaseModel, wanted: BaseModel) -> list[str]:
    """The keys in which two models differ, each as `key stored, not wanted`."""
    then, now = (flatten(side.model_dump(mode="json")) for side in (stored, wanted))
    return [f"{key} {then.get(key)}, not {now.get(key)}" for key in then | now if then.get(key) != now.get(key)]


def names_a_network(recipe: PathLike | Recipe) -> bool:
    """Whether a recipe of the user's own says which network to train."""
    if isinstance(recipe, Recipe):
        return True
    own = [values for path, values in _lineage(str(recipe)) if path.parent != _BUILTIN.resolve()]
    return any(isinstance(network := values.get("network"), dict) and "arch" in network for values in own)


def _lineage(name: str) -> list[tuple[Path, dict[str, Any]]]:
    """A recipe's file and values, then those of each parent that it extends."""
    found: dict[Path, dict[str, Any]] = {}
    beside = Path()
    while True:
        path = (_BUILTIN / f"{name}.toml" if name in builtin_names() else beside / name).resolve()
        if path in found:
            raise FastbirdError(f"The recipe {name} extends itself.")
        if not path.is_file():
            raise FastbirdError(
                f"The recipe {name} is neither a file nor built in ({', '.join(builtin_names())})."
                + did_you_mean(name, builtin_names())
            )
        try:
            found[path] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise FastbirdError(f"The recipe {name} is not valid TOML in UTF-8: {error}.") from error
        if "extends" not in found[path]:
            return list(found.items())
        name = str(found[path].pop("extends"))
        beside = path.parent


def _resolve(name: str) -> dict[str, Any]:
    # The default entries are spelt out, so that their keys can be set.
    values: dict[str, Any] = {
        "network": {"head": {"kind": "linear"}},
        "loss": [{"kind": "bce"}],
        "update": {"kind": "adamw"},
    }
    for _, own in reversed(_lineage(name)):
        values = _merged(values, own)
    return values


def _merged(parent: Any, child: Any) -> Any:
    """Tables merge unless the child names another kind. Lists and values replace."""
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    if child.get("kind", parent.get("kind")) != parent.get("kind"):
        return child
    return parent | {key: _merged(parent.get(key), value) for key, value in child.items()}


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *path, last = key.split(".")
    node: Any = values
    for depth, name in enumerate(path):
        if isinstance(node, list):
            node = _entry(node, name, path[depth - 1], key)
        elif isinstance(node, dict):
            if node.get(name) is None:
                node[name] = [] if node is values and name in _LISTS else {}
            node = node[name]
    is_off = value is None or (isinstance(value, str) and value.lower() in ("none", "off"))
    if isinstance(node, list) and path[0] in _LISTS and (is_off or isinstance(value, bool | dict)):
        entry = _entry(node, last, path[0], key)
        if is_off or value is False:
            node.remove(entry)
        else:
            entry.update(value if isinstance(value, dict) else {})
        return
    if not isinstance(node, dict):
        raise FastbirdError(f"Cannot set {key}: name one value, as in update.lr or waveform.sumix.p.")
    if last == "kind" and node.get(last, value) != value:
        node.clear()  # the other kind's settings do not apply
    if isinstance(value, bool) and list(specs_in(_follow([*path, last])[2])):  # a switch for a whole table or list
        is_off, value = not value, {}
    if is_off:
        node[last] = [] if key in _LISTS else None
    else:
        node[last] = _merged(node.get(last), value)


def _entry(entries: list[Any], kind: str, slot: str, key: str) -> dict[str, Any]:
    """The entry of a kind in one of the recipe's lists. If there is none, it is added at the end."""
    kinds = kinds_in(Recipe.model_fields[slot].annotation) if slot in _LISTS else []
    if kind not in kinds:
        raise FastbirdError(
            f"Cannot set {key}: {slot} takes {', '.join(kinds) or 'no kind'}.{did_you_mean(kind, kinds)}"
        )
    found = [entry for entry in entries if isinstance(entry, dict) and entry.get("kind") == kind]
    if not found:
        entries.append({"kind": kind})
    return found[0] if found else entries[-1]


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
        return _wrong_choice(f"{key}.kind", given, kinds_in(annotation))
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
        options = list(specs_in(annotation))
        if tagged := [each for each in options if len(options) > 1 and name in kinds_of(each)]:
            key += [name] if get_origin(annotation) is tuple else []  # only a list's entries go by their kind
            annotation = tagged[0]
        elif options:
            model = options[0]
            annotation = model.model_fields[name].annotation if name in model.model_fields else None
            key.append(name)
    return ".".join(key), model, annotation
