"""Keeps the first column of docs/api.md's tables true. People write the second."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "api.md"

_ROW = re.compile(r"^\| `([\w.]+)[^`]*`.*? \| (?=[^|\n]*\|$)", re.MULTILINE)
_MODULE = re.compile(r"turnledger\.(extend\.|testing\.|integrations\.\w+\.)?")
_CALLABLE = re.compile(r"([a-z ]*)def (\(.*\))(?: -> (.*))?")


def names(page):
    return _ROW.findall(page)


def short(surface):
    """The Python names, without their modules."""
    return {_MODULE.sub("", name): form for name, form in surface.items() if _MODULE.match(name)}


def refreshed(page, surface):
    forms = short(surface)

    def cell(row):
        return "| " + _signature(row[1], forms).replace("|", "\\|") + " | "

    return _ROW.sub(cell, page)


def _signature(name, forms):
    if called := _CALLABLE.fullmatch(forms[name]):
        returns = f" → `{called[3]}`" if called[3] not in (None, "None") else ""
        return f"`{name}{called[2]}`{returns}"
    if forms[name] != "class":
        return f"`{name} = {forms[name].partition(' ')[2]}`"
    made = forms.get(f"{name}()", "def ()").removeprefix("def ")
    attributes = [
        member.removeprefix(f"{name}.")
        for member, form in forms.items()
        if member.startswith(f"{name}.") and "attribute" in form
    ]
    bases = [fact.rpartition(" ")[2] for fact in forms if fact.startswith(f"{name} is ")]
    others = [
        f"`{attribute}`"
        for attribute in attributes
        if not re.search(rf"[( ]{attribute}[,=)]", made)
        and not any(f"{base}.{attribute}" in forms for base in bases)
    ]
    return f"`{name}{'' if made == '()' else made}`" + (
        f" with {', '.join(others)}" if others else ""
    )
