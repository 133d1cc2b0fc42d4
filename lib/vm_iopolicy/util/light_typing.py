"""The names from `typing` that modules on a guest's start path use, without importing `typing`.

Importing `typing` and defining classes with its NamedTuple, which compiles every annotation, would
be a sixth of a hook's time. A type checker sees the real names. At run time they are substitutes
that keep no type information, so pydantic's models cannot use them.
"""

__all__ = [
    "TYPE_CHECKING",
    "Any",
    "Final",
    "Literal",
    "NamedTuple",
    "Protocol",
    "TypeVar",
    "TypedDict",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Final, Literal, NamedTuple, Protocol, TypedDict, TypeVar
else:
    from collections import namedtuple

    class _AnyType:
        def __init__(self, *_arguments, **_options):
            pass

        def __class_getitem__(cls, _parameters):
            return cls

    class _NamedTupleType(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = list(body["__annotations__"])
            defaults = [body.pop(field) for field in fields if field in body]
            made = namedtuple(name, fields, defaults=defaults)
            for attribute, value in body.items():
                setattr(made, attribute, value)
            return made

    class NamedTuple(metaclass=_NamedTupleType):
        pass

    Any = Final = Literal = TypeVar = _AnyType
    Protocol = object
    TypedDict = dict
