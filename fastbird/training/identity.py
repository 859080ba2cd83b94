"""Checksums of a user's own parts, so that a run with other code, settings or weights is another run."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

import fastbird

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(fastbird.__file__).parent),
)
_PLAIN = bool | int | float | complex | str | bytes | Path | torch.dtype | np.generic | None
# What torch keeps in a module for its own use. A device or a mode changes no run.
_MODULE_BOOKKEEPING = set(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}


def checksums_of(parts: object) -> tuple[str, str]:
    """Of the parts' code and settings; and of their state: tensors, and lists that they may fill as they run."""
    definition, state = hashlib.sha256(), hashlib.sha256()
    for is_state, content in _describe(parts, is_state=False, seen={}):
        (state if is_state else definition).update(content if isinstance(content, bytes) else f"{content}\n".encode())
    return definition.hexdigest()[:16], state.hexdigest()[:16]


def _describe(value: Any, is_state: bool, seen: dict[int, object]) -> Iterator[tuple[bool, str | bytes]]:
    if isinstance(value, _PLAIN):
        yield is_state, repr(value)
    elif isinstance(value, torch.Tensor):
        yield is_state, f"{value.dtype}{list(value.shape)}{value.requires_grad}"
        yield True, value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield True, repr(value.tolist())
    elif id(value) not in seen:
        seen[id(value)] = value  # held, so that its id is not used again
        yield is_state, getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__qualname__)
        for inner in _contents(value):
            yield from _describe(inner, is_state or isinstance(value, list), seen)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        closure = tuple(cell.cell_contents for cell in value.__closure__ or () if cell != CellType())
        own_code = [] if _is_installed(value) else [value.__code__, _globals_used(value.__code__, value.__globals__)]
        return [*own_code, value.__defaults__, value.__kwdefaults__, closure]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, type):
        members = [each for base in value.__mro__ if _is_own(base) for each in vars(base).items()]
        return [(name, each) for name, each in members if isinstance(each, FunctionType) or not _is_special(name)]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, ModuleType) or not (callable(value) or _has_settings(value)):
        return []
    attributes = getattr(value, "__dict__", {})
    return [type(value), {name: each for name, each in attributes.items() if name not in _MODULE_BOOKKEEPING}]


def _has_settings(value: object) -> bool:
    """A spec, a dataclass, a namespace or a user's own object; not a logger, a file or another library's machinery."""
    is_record = hasattr(type(value), "model_fields") or hasattr(value, "__dataclass_fields__")
    return is_record or "Namespace" in type(value).__name__ or bool(_contents(type(value)))


def _globals_used(code: CodeType, scope: dict[str, Any]) -> dict[str, Any]:
    used = {name: scope[name] for name in code.co_names if name in scope}
    for name, module in used.items():
        if isinstance(module, ModuleType) and _is_own(module):  # as in config.GAIN
            used[name] = {key: vars(module)[key] for key in code.co_names if key in vars(module)}
    for inner in code.co_consts:
        used |= _globals_used(inner, scope) if isinstance(inner, CodeType) else {}
    return used


def _is_special(name: str) -> bool:
    return name.startswith(("__", "_abc_"))


def _is_own(value: type | ModuleType) -> bool:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if getattr(value, "__module__", None) == "__main__":  # a notebook has no file
        return True
    return not (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)


def _is_installed(function: FunctionType) -> bool:
    """A library's function goes by its name, so that an upgrade does not make another run."""
    return function.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
