"""What every part of a recipe is made of."""

from collections.abc import Iterator
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

Probability = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]


class Spec(BaseModel):
    """A table of a recipe. The comment beside a key is its line in docs/recipe-keys.md."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="after")
    def _ranges_are_in_order(self) -> Self:
        for low in (name for name in type(self).model_fields if name.startswith("min_")):
            high = "max" + low.removeprefix("min")
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"{low} must not exceed {high}")
        return self


def specs_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The specs that a type allows, however they are nested in unions and tuples."""
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from specs_in(argument)


def kinds_of(model: type[BaseModel]) -> tuple[str, ...]:
    return get_args(model.model_fields["kind"].annotation) if "kind" in model.model_fields else ()


def kinds_in(annotation: Any) -> list[str]:
    """The kinds that a slot takes."""
    return [kind for spec in specs_in(annotation) for kind in kinds_of(spec)]
