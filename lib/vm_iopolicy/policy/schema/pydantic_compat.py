"""Hides the differences between pydantic 1.10 (Debian 12) and pydantic 2 (Debian 13)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pydantic

UNKNOWN_KEY = "unknown key"
NOT_A_MAPPING = "not a mapping"
MISSING = "missing"
BAD_VALUE = "bad value"

_V1 = pydantic.VERSION.startswith("1.")
# Each version lacks some of the other's names, so the type checker must not check them.
_pydantic: Any = pydantic
_KINDS = {
    "value_error.extra": UNKNOWN_KEY,
    "extra_forbidden": UNKNOWN_KEY,
    "type_error.dict": NOT_A_MAPPING,
    "dict_type": NOT_A_MAPPING,
    "model_type": NOT_A_MAPPING,
    "value_error.missing": MISSING,
    "missing": MISSING,
    "type_error.none.not_allowed": MISSING,
}


class BadValue(ValueError):
    """A value cannot be parsed."""

    def __init__(self, cause: str, hint: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint


class FieldError(NamedTuple):
    route: tuple[str | int, ...]
    kind: str
    message: str
    hint: str | None = None


class ValidationFailed(Exception):
    def __init__(self, errors: list[FieldError]) -> None:
        super().__init__(errors)
        self.errors = errors


def public_name(field: str) -> str:
    """Return a field's key in a file. The fields for `class` and `for` end in an underscore."""
    return field.removesuffix("_")


class Scalar:
    """A type whose values are whatever `parse` returns."""

    @classmethod
    def parse(cls, value: object) -> object:
        raise NotImplementedError

    @classmethod
    def __get_validators__(cls) -> Iterator[Callable[[object], object]]:
        yield cls.parse

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        validator = {"type": "no-info", "function": cls.parse}
        return {"type": "function-plain", "function": validator}


class Section(pydantic.BaseModel, extra="forbid", alias_generator=public_name):
    """A mapping with a fixed set of keys."""

    if _V1:
        # Version 1 would take a list of pairs, or an empty string, for a mapping.
        @classmethod
        def validate(cls, value: Any) -> Any:
            values, given, error = _pydantic.validate_model(cls, _mapping(value))
            if error:
                raise error
            return cls.construct(given, **values)

        @_pydantic.validator("*", pre=True)  # type: ignore[untyped-decorator]
        def _no_pairs(cls, value: Any, field: Any) -> Any:
            return _mapping(value) if field.key_field and value is not None else value


def _mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _pydantic.errors.DictError()
    return value


def validate(model: type[Section], data: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that `data` has, with their parsed values. Raises ValidationFailed."""
    factory: Any = model
    try:
        section = factory.validate(data) if _V1 else factory.model_validate(data)
    except pydantic.ValidationError as error:
        raise ValidationFailed([_field_error(details) for details in error.errors()]) from None
    parsed: dict[str, Any] = _dump(section, data)
    return parsed


def _field_error(error: Any) -> FieldError:
    message = error["msg"].removeprefix("Value error, ")
    # Version 1 passes on the attributes of a BadValue, and version 2 passes on the exception.
    context = error.get("ctx", {})
    hint = context.get("hint") if _V1 else getattr(context.get("error"), "hint", None)
    return FieldError(tuple(error["loc"]), _KINDS.get(error["type"], BAD_VALUE), message, hint)


def _dump(value: Any, given: Any) -> Any:
    if isinstance(value, Section):
        value = {public_name(field): member for field, member in vars(value).items()}
    if isinstance(value, dict):
        return {key: _dump(value[key], member) for key, member in given.items()}
    return value
