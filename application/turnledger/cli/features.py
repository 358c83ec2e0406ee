"""Finds a team's features: those that are installed, and those that the user names."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from traceback import extract_tb
from typing import TypeVar

from turnledger import InvalidArgument
from turnledger.extend import Feature, Projection
from turnledger.text.escape import one_line

T = TypeVar("T")

ENTRY_POINT_GROUP = "turnledger.features"
VARIABLE = "TURNLEDGER_FEATURES"

_NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")


class _Viewing(Feature):
    """A projection that is named alone."""

    def __init__(self, projection: Projection) -> None:
        self.projections = (projection,)


def names_from(given: Iterable[str]) -> tuple[str, ...]:
    """The option adds to the variable, or naming one feature would lose the others' views."""
    listed = " ".join([os.environ.get(VARIABLE, ""), *given])
    return tuple(dict.fromkeys(listed.replace(",", " ").split()))


def load(names: Iterable[str], folder: str | None) -> list[Feature]:
    """The installed features and then the named ones, each once."""
    found: list[tuple[str, Feature | type[Feature]]] = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=attrgetter("name", "value")):
        what = f"The feature {entry.value}, which {entry.dist and entry.dist.name} installed,"
        found += _listed(what, _attempt(what, entry.load, "Repair or uninstall that package."))
    for name in names:
        what = f"The feature {name}"
        found += _listed(what, _named(what, name, folder))
    # An instance may have been given settings, so it stands for its class.
    made = {type(each) for _, each in found}
    features: list[Feature] = []
    for what, each in found:
        if isinstance(each, Feature):
            features += [] if any(_is_same(each, other) for other in features) else [each]
        elif each not in made:
            made.add(each)
            features.append(_instance(what, each))
    return features


def projection(name: str, folder: str | None) -> Projection:
    """An instance, or a class that takes no arguments."""
    what = f"The projection {name}"
    found = _named(what, name, folder)
    if isinstance(found, type) and issubclass(found, Projection):
        return _instance(what, found)
    if not isinstance(found, Projection):
        raise InvalidArgument(f"{name} is not a projection. Name a Projection class or instance.")
    return found


def key_service(name: str, folder: str | None) -> object:
    """An instance, or a class that takes no arguments."""
    what = f"The key service {name}"
    found = _named(what, name, folder)
    return _instance(what, found) if isinstance(found, type) else found


def names_an_object(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def _listed(what: str, found: object) -> Iterator[tuple[str, Feature | type[Feature]]]:
    for each in found if isinstance(found, list | tuple) else [found]:
        if isinstance(each, Feature) or (isinstance(each, type) and issubclass(each, Feature)):
            yield what, each
        elif isinstance(each, Projection):
            yield what, _Viewing(each)
        elif isinstance(each, type) and issubclass(each, Projection):
            yield what, _Viewing(_instance(what, each))
        else:
            kind = each if isinstance(each, type) else type(each)
            raise InvalidArgument(
                f"{what} could not be loaded: {kind.__name__} is not a turnledger.extend.Feature. "
                "Name an instance of one, its class, or a list of those. A Projection will also do."
            )


def _is_same(one: Feature, other: Feature) -> bool:
    if isinstance(one, _Viewing) and isinstance(other, _Viewing):
        return type(*one.projections) is type(*other.projections)
    return type(one) is type(other) and vars(one) == vars(other)


def _instance(what: str, cls: Callable[[], T]) -> T:
    return _attempt(what, cls, "If the class takes arguments, name an instance of it.")


def _named(what: str, name: str, folder: str | None) -> object:
    if not (parts := _NAME.fullmatch(name)):
        raise InvalidArgument(
            f"{one_line(what)} could not be loaded. Name it as MODULE:NAME, such as "
            "acme.support:Refunds, and not by its file."
        )
    advice = f"Check the name, and that the module is installed or in {folder or 'this folder'}."
    return _attempt(what, partial(_imported, parts[1], parts[2], folder), advice)


def _imported(module: str, attribute: str, folder: str | None) -> object:
    with _also_in(folder, module.partition(".")[0]):
        return attrgetter(attribute)(import_module(module))


@contextmanager
def _also_in(folder: str | None, package: str) -> Iterator[None]:
    """The folder comes last, and only for this import, so no file there stands in for another."""
    if package in sys.modules or find_spec(package):
        yield
        return
    sys.path.append(path := str(Path(folder or "").absolute()))
    try:
        yield
    finally:
        # The module may have added it too, and then means it to stay.
        if path in sys.path:
            del sys.path[-1 - sys.path[::-1].index(path)]


def _attempt(what: str, step: Callable[[], T], advice: str) -> T:
    try:
        # Standard output may be JSON for a script, a hook's reply or the MCP protocol.
        with redirect_stdout(sys.stderr):
            return step()
    except (Exception, SystemExit) as error:
        lines = [frame for frame in extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f", at {lines[-1].filename}:{lines[-1].lineno}" if lines else ""
        cause = one_line(f"{type(error).__name__}: {error}{place}")
        raise InvalidArgument(f"{what} could not be loaded ({cause}). {advice}") from error
