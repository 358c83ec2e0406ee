"""The record of the public surface, and the rules for what may change in it.

A surface maps each name to its form, such as `def (id, *, user=None) -> str`. A fact that merely
holds, such as `turnledger.Conflict is LedgerError`, has an empty form.
"""

import ast
import re
from pathlib import Path

FILE = Path(__file__).with_name("surface.txt")
COMMAND = ".venv/bin/python -m tests.surface"

_HEADING = f"# What users may rely on. It only grows. To record additions:  {COMMAND}\n"
_DEMANDS = ("required ", "abstract ")
_CALLABLE = re.compile(r"([a-z ]*def) (\(.*\))( -> .*)?")


def read(file=FILE):
    lines = file.read_text("utf-8").splitlines()
    return dict(line.partition(": ")[::2] for line in lines if not line.startswith("#"))


def update(surface, file=FILE):
    """Record the surface, unless it breaks the record. Return the breaks."""
    if not (found := breaks(read(file), surface)):
        lines = (f"{name}: {form}" if form else name for name, form in sorted(surface.items()))
        file.write_text(_HEADING + "".join(f"{line}\n" for line in lines), "utf-8")
    return found


def unrecorded(old, new):
    return sorted(name for name, form in new.items() if old.get(name) != form)


def breaks(old, new):
    """Each change that could stop a program written against `old`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name, form in new.items():
        if name in old and (cause := _incompatibility(old[name], form)):
            found.append(f"{name}: {cause}")
        elif name not in old and form.startswith(_DEMANDS) and _owner(name) in old:
            found.append(f"{name} is new and {form.split()[0]}")
    return found


def _owner(name):
    return re.sub(r"[. ][^. ]+$", "", name)


def _incompatibility(old, new):
    if old == new or (old.startswith(_DEMANDS) and _is_relaxed(old, new)):
        return None
    was, now = _CALLABLE.fullmatch(old), _CALLABLE.fullmatch(new)
    # Users implement what is abstract, so there even a new option is a break.
    if was and now and was.group(1, 3) == now.group(1, 3) and not old.startswith("abstract"):
        return next(_broken_calls(_parameters(was[2]), _parameters(now[2])), None)
    return f"was `{old}`, and is now `{new}`"


def _is_relaxed(old, new):
    return old.partition(" ")[2] == new.partition(" = ")[0] or old.partition(" ")[2] == new


def _parameters(signature):
    return ast.parse(f"def f{signature}: ...").body[0].args


def _broken_calls(old, new):
    was, now = _defaults(old), _defaults(new)
    places = [p.arg for p in new.posonlyargs + new.args]
    keywords = {p.arg for p in new.args + new.kwonlyargs}
    successors = {p.arg: p.arg for p in old.args + old.kwonlyargs}
    successors |= {p.arg: place for p, place in zip(old.posonlyargs, places, strict=False)}
    for name in (p.arg for p in old.args + old.kwonlyargs if p.arg not in keywords):
        yield f"{name} can no longer be given by name"
    for index, parameter in enumerate(old.posonlyargs + old.args):
        if places[index : index + 1] != [successors.get(parameter.arg)]:
            yield f"{parameter.arg} has lost its position"
    for name, default in was.items():
        if default is not None and now.get(successors.get(name)) != default:
            yield f"{name} no longer defaults to {default}"
    if (old.vararg and not new.vararg) or (old.kwarg and not new.kwarg):
        yield "it no longer takes any number of arguments"
    for name in (name for name in now if name not in successors.values()):
        if now[name] is None:
            yield f"{name} is new and required"
        elif (old.vararg and name in places) or (old.kwarg and name in keywords):
            yield f"{name} takes an argument that used to be passed on"


def _defaults(parameters):
    """Each named parameter's default as source, or None if it is required."""
    positional = parameters.posonlyargs + parameters.args
    values = [None] * (len(positional) - len(parameters.defaults)) + parameters.defaults
    pairs = zip(positional + parameters.kwonlyargs, values + parameters.kw_defaults, strict=True)
    return {parameter.arg: value and ast.unparse(value) for parameter, value in pairs}
