"""The surface of the Python API."""

import ast
import inspect
import pkgutil
import textwrap
from functools import cache
from importlib import import_module
from typing import ClassVar, Unpack, get_args, get_origin

from turnledger import integrations
from turnledger.extend import Event

from .annotations import choices, hints, is_ours, parameters, spelled

MODULES = [
    "turnledger",
    "turnledger.extend",
    "turnledger.testing",
    *(
        m.name
        for m in pkgutil.iter_modules(integrations.__path__, f"{integrations.__name__}.")
        if m.ispkg
    ),
]

# Only a ledger makes these, so their constructors are its own affair.
_HANDED_OUT = ("Handle", "Replay", "Batch", "Work")
_BOOKKEEPING = {"point", "exchange", "tally", "stale"}
_FIXED_VALUES = {"code", "retryable", "event_type", "kind"}
_SPECIAL = {"__call__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def exported(modules=MODULES):
    loaded = [import_module(m) if isinstance(m, str) else m for m in modules]
    return {f"{m.__name__}.{name}": getattr(m, name) for m in loaded for name in m.__all__}


def describe(modules=MODULES):
    things, surface = exported(modules), {}
    public = [thing for thing in things.values() if _is_class(thing)]
    for name, thing in things.items():
        if _is_class(thing):
            surface.update(_class(name, thing, public))
        elif inspect.isfunction(thing):
            surface.update(_function(name, thing))
        else:
            surface[name] = f"= {thing!r}" if isinstance(thing, str) else f"type {spelled(thing)}"
    return surface


@cache
def members(cls):
    """Each public member that is ours, as it was declared. A bare attribute's is None."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        if base is not Event or cls is Event:
            found |= dict.fromkeys([*inspect.get_annotations(base), *_assigned(base)]) | vars(base)
    # A framework's own hooks change when it does.
    frameworks = [b for b in cls.__mro__ if not is_ours(b) and not _is_from(b, "eventsourcing")]
    return {
        name: member
        for name, member in found.items()
        if (name in _SPECIAL or not name.startswith(("_", "test_")))
        and not any(name in vars(framework) for framework in frameworks)
        and not (_is_core_event(cls) and name in _BOOKKEEPING | {"permanent", "sources"})
    }


def constructor(cls):
    """What holds the annotations of a class that users may call, and otherwise None."""
    if cls.__name__.endswith(_HANDED_OUT) or _is_core_event(cls) or _is_protocol(cls):
        return None
    if hasattr(cls, "__struct_fields__") or hasattr(cls, "_fields"):
        return cls
    for base in filter(is_ours, cls.__mro__):
        if own := next((name for name in ("__init__", "__new__") if name in vars(base)), None):
            return getattr(base, own)
    return None


def _class(name, cls, public):
    yield name, "class"
    ours = list(filter(is_ours, cls.__mro__))
    foreign = [b for base in ours for b in base.__bases__ if not is_ours(b)]
    for base in cls.__mro__[1:-1]:
        is_named = base in public or base in foreign or _is_from(base, "builtins")
        if is_named and base is not BaseException and not _is_from(base, "typing", "abc"):
            yield f"{name} is {base.__name__}", ""
    if maker := constructor(cls):
        yield f"{name}()", f"def {parameters(maker, bound=maker is not cls)}"
        yield from _choices(name, maker)
    for member, declared in members(cls).items():
        yield from _member(f"{name}.{member}", cls, member, declared)


def _member(name, cls, member, declared):
    is_demanded = getattr(declared, "__isabstractmethod__", False) or _is_protocol(cls)
    prefix = "abstract " if is_demanded else ""
    if isinstance(declared, classmethod | staticmethod):
        yield from _function(name, getattr(cls, member), f"{prefix}static ")
    elif inspect.isfunction(declared):
        yield from _function(name, declared, prefix, bound=True)
    elif member in _FIXED_VALUES and isinstance(getattr(cls, member, None), str | bool):
        yield name, f"= {getattr(cls, member)!r}"
    elif isinstance(declared, property):
        yield name, f"{prefix}attribute{_type(name, declared.fget, 'return', ' ')}"
    elif get_origin(hints(cls).get(member)) is ClassVar:
        yield name, f"{'' if hasattr(cls, member) else 'abstract '}class attribute"
    else:
        yield name, f"attribute{_type(name, cls, member, ' ')}"


def _function(name, function, prefix="", *, bound=False):
    prefix += "async " * inspect.iscoroutinefunction(function)
    prefix += "async generator " * inspect.isasyncgenfunction(function)
    # An awaited method has the annotations of the plain one, whose handles are not its own.
    returns = "" if hasattr(function, "__wrapped__") else _type(name, function, "return", " -> ")
    yield name, f"{prefix}def {parameters(function, bound=bound)}{returns}"
    yield from _choices(name, function)


def _type(name, holder, key, before):
    """An adapter's types are its framework's."""
    annotations = {} if ".integrations." in name else hints(holder)
    return before + spelled(annotations[key]) if key in annotations else ""


def _choices(name, function):
    annotations = {} if ".integrations." in name else hints(function)
    for parameter, annotation in annotations.items():
        if get_origin(annotation) is Unpack:
            yield from ((f"{name}({key}=)", "") for key in hints(get_args(annotation)[0]))
        elif parameter != "return":
            yield from ((f"{name}({parameter}={value!r})", "") for value in choices(annotation))


def _assigned(cls):
    """What the constructor sets on `self`."""
    init = vars(cls).get("__init__")
    if not inspect.isfunction(init) or init.__code__.co_filename.startswith("<"):
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
    stores = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return [node.attr for node in stores if ast.unparse(node.value) == "self"]


def _is_class(thing):
    return isinstance(thing, type) and not get_origin(thing)


def _is_from(cls, *packages):
    return cls.__module__.partition(".")[0] in packages


def _is_protocol(cls):
    return getattr(cls, "_is_protocol", False)


def _is_core_event(cls):
    return issubclass(cls, Event) and cls is not Event
