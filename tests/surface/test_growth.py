"""The product against its record, and the rules that a new public name must meet."""

import inspect
import re
import typing

from surface import library, outputs, product, record, reference
from surface.annotations import hints, is_ours, parts
from turnledger import LedgerError

# The design, eventsourcing or a framework fixes these signatures.
POSITIONAL_OPTIONS = re.compile(r"Message\.|LedgerSession\.|Store\.")
# What a command acts on or with, which it can also do without.
SUBJECTS = {"id", "labels", "summarizer", "view"}


def signatures():
    """Each function or class that holds public annotations, with its public name."""
    for name, thing in library.exported().items():
        if inspect.isfunction(thing):
            yield name, thing
        elif inspect.isclass(thing) and is_ours(thing):
            for member, declared in library.members(thing).items():
                function = getattr(declared, "fget", None) or getattr(thing, member, None)
                if inspect.isroutine(function) and hasattr(function, "__code__"):
                    yield f"{name}.{member}", function


def test_nothing_that_was_recorded_is_broken():
    assert record.breaks(record.read(), product.surface()) == []


def test_every_addition_is_recorded():
    assert record.unrecorded(record.read(), product.surface()) == [], f"Run {record.COMMAND}"


def test_the_keys_of_every_json_flag_are_recorded():
    flags = (re.fullmatch("cli (.*) --json", name) for name in product.surface())
    assert {flag[1] for flag in flags if flag} <= set(outputs.RUNS)


def test_every_error_code_belongs_to_an_error_that_can_be_imported():
    def family(error):
        return {error}.union(*map(family, error.__subclasses__()))

    coded = [error for error in family(LedgerError) if is_ours(error) and "code" in vars(error)]
    assert [error for error in coded if error not in library.exported().values()] == []


def test_users_can_name_every_type_that_they_are_given_or_asked_for():
    things = library.exported()
    annotations = [
        a for name, f in signatures() if "integrations" not in name for a in hints(f).values()
    ]
    for name, cls in things.items():
        if inspect.isclass(cls) and is_ours(cls) and "integrations" not in name:
            annotations += [a for field, a in hints(cls).items() if field in library.members(cls)]
            annotations += hints(library.constructor(cls) or object).values()
    used = {part for a in annotations for part in parts(a) if inspect.isclass(part)}
    private = {cls.__name__ for cls in used if is_ours(cls) and cls not in things.values()}
    # One is `erase`'s default, which nobody should pass, and the other lists keyword arguments.
    assert private == {"Unset", "Options"}


def test_a_framework_can_read_the_hints_of_a_method_that_is_given_as_a_tool():
    for name, function in signatures():
        if "integrations" not in name and not name.endswith(".__init__"):
            typing.get_type_hints(function)


def test_options_are_keyword_only():
    loose = [
        f"{name}({parameter.name})"
        for name, function in signatures()
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is not parameter.empty
        and parameter.name not in SUBJECTS
        and not POSITIONAL_OPTIONS.search(name)
    ]
    assert loose == []


def test_public_classes_and_functions_have_a_docstring():
    classes = {n: c for n, c in library.exported().items() if inspect.isclass(c) and is_ours(c)}
    assert [name for name, cls in classes.items() if not vars(cls).get("__doc__")] == []
    # An async class does what its twin says, and an adapter what its framework does.
    exempt = re.compile(r"\.Async|\.integrations\.|\.__")
    forms = product.surface()
    functions = {n: f for n, f in signatures() if "def " in forms[n] and not exempt.search(n)}
    assert [name for name, function in functions.items() if not inspect.getdoc(function)] == []


def test_the_reference_shows_true_signatures():
    page = reference.PAGE.read_text("utf-8")
    assert page == reference.refreshed(page, product.surface()), f"Run {record.COMMAND}"


def test_the_reference_has_a_row_for_every_name_and_method():
    forms, listed = (
        reference.short(product.surface()),
        reference.names(reference.PAGE.read_text("utf-8")),
    )
    wanted = set()
    for name in filter(re.compile(r"\w+(\.[a-z]\w*)?").fullmatch, forms):
        owner, _, member = name.partition(".")
        bases = [base for base in listed if f"{owner} is {base}" in forms]
        is_elsewhere = any(f"{base}.{member}" in forms for base in bases) or owner.startswith(
            "Async"
        )
        if f"{owner}.code" in forms and f"{owner} is Exception" in forms:
            continue  # docs/errors.md has those.
        if not member or ("def " in forms[name] and not is_elsewhere):
            wanted.add(name)
    assert sorted(wanted - set(listed)) == []
    assert len(listed) == len(set(listed))
