"""The differences between pydantic 1.10 (Debian 12) and 2 (Debian 13)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pydantic

UNKNOWN_KEY = "unknown key"
NOT_A_MAPPING = "not a mapping"
MISSING = "missing"
BAD_VALUE = "bad value"

_V1 = pydantic.VERSION.startswith("1.")
# Each version's names are absent from the other, which a type checker would hold against us.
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


class Complaint(NamedTuple):
    route: tuple[str | int, ...]
    kind: str
    message: str


class Rejected(Exception):
    def __init__(self, complaints: list[Complaint]) -> None:
        super().__init__(complaints)
        self.complaints = complaints


def public_name(field: str) -> str:
    """`class` and `for` are Python's keywords, so their fields end in an underscore."""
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
    """The keys that `data` has, with their parsed values. Raises Rejected."""
    factory: Any = model
    try:
        section = factory.validate(data) if _V1 else factory.model_validate(data)
    except pydantic.ValidationError as error:
        raise Rejected([_complaint(each) for each in error.errors()]) from None
    parsed: dict[str, Any] = _dump(section, data)
    return parsed


def _complaint(error: Any) -> Complaint:
    message = error["msg"].removeprefix("Value error, ")
    return Complaint(tuple(error["loc"]), _KINDS.get(error["type"], BAD_VALUE), message)


def _dump(value: Any, given: Any) -> Any:
    if isinstance(value, Section):
        value = {public_name(field): member for field, member in vars(value).items()}
    if isinstance(value, dict):
        return {key: _dump(value[key], member) for key, member in given.items()}
    return value
