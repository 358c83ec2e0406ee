"""Annotations and signatures as text that is the same on every version of Python."""

import enum
import inspect
import typing
from functools import cache
from types import NoneType, UnionType
from typing import Literal, TypeVar, Union, get_args, get_origin

import turnledger
from turnledger import extend

_PUBLIC = {name: getattr(m, name) for m in (turnledger, extend) for name in m.__all__}


@cache
def hints(thing):
    """Some modules import the public names that they annotate with only for type checkers."""
    if not isinstance(thing, type):
        return typing.get_type_hints(thing, localns=_PUBLIC)
    found = {}
    for base in filter(is_ours, reversed(thing.__mro__)):  # Others' may not resolve at all.
        alone = {"__annotations__": inspect.get_annotations(base), "__module__": base.__module__}
        found |= typing.get_type_hints(type("Alone", (), alone), localns=_PUBLIC)
    return found


def is_ours(cls):
    return cls.__module__.startswith("turnledger")


def parts(annotation):
    """The annotation, and all that it is made of."""
    yield annotation
    for part in annotation if isinstance(annotation, list) else get_args(annotation):
        yield from parts(part)


def choices(annotation):
    return [v for part in parts(annotation) if get_origin(part) is Literal for v in get_args(part)]


def spelled(annotation):
    """A `Literal` is spelled as its type, since its values may grow."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(map(spelled, arguments)))
    if origin is Literal:
        return type(arguments[0]).__name__
    if origin:
        return f"{spelled(origin)}[{', '.join(map(spelled, arguments))}]"
    if isinstance(annotation, list):
        return f"[{', '.join(map(spelled, annotation))}]"
    if isinstance(annotation, TypeVar):
        return "T"
    return {None: "None", NoneType: "None", ...: "..."}.get(annotation) or annotation.__name__


def parameters(function, *, bound=False):
    """Names, kinds and defaults, such as `(id, *, user=None)`."""
    listed = list(inspect.signature(function).parameters.values())[bound:]
    plain = [p.replace(annotation=p.empty, default=_default(p.default)) for p in listed]
    return str(inspect.Signature(plain))


class _Source(str):
    __repr__ = str.__str__


def _default(value):
    if inspect.isfunction(value):
        return _Source(value.__name__)
    if isinstance(value, enum.Enum):
        return _Source(value.name)
    return _Source("...") if repr(value) == "<factory>" else value
