"""Tracebacks, reprs and pickles name the module that a user imports from."""

import inspect
import pickle
import subprocess
import sys
import typing

import msgspec
import pytest

import turnledger
from turnledger import Hit, Ledger, Message, SessionHeld, ToolCall, extend

CLASSES = {
    thing: f"{module.__name__}.{name}"
    for module in (extend, turnledger)
    for name in module.__all__
    if isinstance(thing := getattr(module, name), type)
}


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize("cls", CLASSES, ids=CLASSES.get)
def test_a_public_class_has_its_public_name_and_can_still_be_inspected(cls):
    assert repr(cls) == f"<class '{CLASSES[cls]}'>"
    assert pickle.loads(pickle.dumps(cls)) is cls
    # SQLAlchemy's own hints resolve only for a type checker.
    if cls not in (extend.AnyText, extend.SecretBytes, extend.SecretText):
        typing.get_type_hints(cls)
    if issubclass(cls, msgspec.Struct):
        msgspec.structs.fields(cls)
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            assert "def " in inspect.getsource(method)


def test_a_traceback_names_the_public_module():
    said = python("from turnledger import Ledger; Ledger('memory://').resume('s')").stderr
    assert said.splitlines()[-1].startswith("turnledger.SessionNotFound: ")


def test_a_class_that_the_program_never_imported_has_its_public_name():
    program = """if True:
        import sys
        from turnledger import Ledger
        ledger = Ledger("memory://")
        session = ledger.create()
        session.commit(lambda batch: print(type(batch)))
        print(type(session), type(ledger.events()[0].data), "turnledger.extend" in sys.modules)
    """
    assert python(program).stdout == (
        "<class 'turnledger.extend.Batch'>\n"
        "<class 'turnledger.SessionHandle'> <class 'turnledger.extend.Created'> False\n"
    )


def test_every_core_event_and_only_public_classes_are_named_without_importing_extend():
    named = {name for names in turnledger._HANDED_OUT.values() for name in names}
    assert {cls.__name__ for cls in CLASSES if issubclass(cls, extend.Event)} <= named
    for home, names in turnledger._HANDED_OUT.items():
        assert all(getattr(sys.modules[home], name) is getattr(extend, name) for name in names)


def test_a_quoted_annotation_resolves_though_its_class_was_never_imported():
    program = """if True:
        import msgspec, typing
        from turnledger import Ledger, Message
        ledger = Ledger("memory://")
        ledger.create().append(Message.user("zebra"), Message.assistant("yes"))
        [hit] = ledger.search("zebra", neighbours=1)
        typing.get_type_hints(type(hit))
        print(msgspec.json.decode(msgspec.json.encode(hit), type=type(hit)) == hit)
    """
    assert python(program).stdout == "True\n"


def test_errors_and_values_reach_a_new_process():
    ledger = Ledger("memory://")
    call = Message.assistant(tool_calls=[ToolCall("c1", "refund")])
    ledger.create("s").append(Message.user("zebra"), call)
    with pytest.raises(SessionHeld) as held:
        ledger.resume("s")
    sent = pickle.dumps([held.value, ledger.search("zebra")[0], list(ledger.events())])
    program = f"import pickle; print(pickle.dumps(pickle.loads({sent!r})).hex())"
    error, hit, events = pickle.loads(bytes.fromhex(python(program).stdout))
    assert (type(error), str(error)) == (SessionHeld, str(held.value))
    assert isinstance(hit, Hit) and events == list(ledger.events())


def test_a_pickle_that_names_an_inner_module_still_loads():
    assert pickle.loads(b"cturnledger_domain.messages\nMessage\n.") is Message
