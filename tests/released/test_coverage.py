"""The released stores hold all that the source can write, and docs/record.md describes it."""

import importlib
import json
import pkgutil
import re
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import msgspec
import pytest

import turnledger
from released import stores
from released.stores import parsed, records_of
from turnledger.extend import Event, UnknownEvent
from turnledger_domain.messages import Role
from turnledger_infrastructure.formats import FORMATS, REVISION
from turnledger_infrastructure.record.layout import Body, Header
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.registry import Registry

PACKAGES = (
    "turnledger",
    "turnledger_domain",
    "turnledger_infrastructure",
    "turnledger_projections",
)
RECORD = (stores.HOME.parents[1] / "docs" / "record.md").read_text("utf-8")
ADVICE = "Add a story to tests/released/stories, and generate a new release beside the others."


@cache
def event_classes():
    for package in map(importlib.import_module, PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.startswith(("turnledger.__main__", "turnledger.testing.")):
                importlib.import_module(module.name)
    found, waiting = {}, [Event]
    while waiting:
        waiting += (cls := waiting.pop()).__subclasses__()
        if cls.__module__.partition(".")[0] in PACKAGES and hasattr(cls, "event_type"):
            found[cls.event_type] = cls
    return found


@cache
def released():
    """The header and body of every event in every release's JSONL store."""
    found = []
    for release in stores.releases():
        with TemporaryDirectory() as folder:
            found += map(parsed, records_of(stores.copy_files(release, "jsonl", Path(folder))))
            if (release / "encrypted").exists():  # Only its first event is plain.
                copy = shutil.copytree(release / "encrypted" / "ledger", Path(folder, "encrypted"))
                found.append(parsed(records_of(f"jsonl:///{copy}")[0]))
    return found


def data_of(type):
    return [body["data"] for header, body in released() if body and header["type"] == type]


def test_every_event_type_and_schema_version_is_in_a_release():
    held = {(header["type"], header.get("schema", 1)) for header, body in released() if body}
    written = {(name, cls.schema_version) for name, cls in event_classes().items()}
    assert written - held == set(), ADVICE
    assert {name for name, _ in held if not name.startswith("acme.")} == set(event_classes())


def test_every_field_of_every_event_is_set_in_a_release():
    unset = {(name, f) for name, cls in event_classes().items() for f in cls.__struct_fields__}
    for header, body in released():
        fields = {*header.get("facts", ()), *(body["data"] if body else ())}
        unset -= {(header["type"], field) for field in fields}
    assert unset == {("erased", "damaged_at")}, ADVICE  # No released store is damaged.


@pytest.mark.parametrize("format", FORMATS)
def test_a_release_has_a_call_in_each_format_after_a_clip_and_a_compaction(format):
    types = [h["type"] for h, _ in released() if h["stream"] == f"acme/session/calls-{format}"]
    assert "turnledger.model_called" in types[max(map(types.index, ("clipped", "compacted"))) :]


def test_every_part_of_a_record_and_of_a_message_is_in_a_release():
    headers, bodies = zip(*released(), strict=True)
    assert {"schema"}.union(*headers) == set(Header.__struct_fields__), ADVICE
    assert set().union(*filter(None, bodies)) == set(Body.__struct_fields__), ADVICE
    messages = [data["message"] for data in data_of("appended")]
    messages += [data["summary"] for data in data_of("compacted")]
    assert {message["role"] for message in messages} == set(get_args(Role)), ADVICE
    blocks = {block["type"] for message in messages for block in message.get("content", ())}
    assert blocks == {cls.__struct_config__.tag for cls in get_args(turnledger.Block)}, ADVICE
    calls = {(call["format"], call["revision"]) for call in data_of("turnledger.model_called")}
    assert calls >= {(format, REVISION) for format in FORMATS}, ADVICE


def test_a_store_has_every_type_of_its_release_and_no_stored_field_is_lost(
    release, copy_url, tmp_path
):
    extensions = [cls for name, cls in event_classes().items() if "." in name]
    mapper, records = RecordMapper(Registry(extensions)), records_of(copy_url)
    twin = records_of(stores.copy_files(release, "jsonl", tmp_path / "twin"))
    assert {record.topic for record in records} == {record.topic for record in twin}
    for record in records:
        (header, body), cls = parsed(record), event_classes().get(record.topic)
        if cls and body:
            event = mapper.to_domain_event(record).data
            assert not isinstance(event, UnknownEvent), event.problem
            if header.get("schema", 1) == cls.schema_version:
                permanent = header.get("facts", {}) if cls.permanent else {}
                assert json.loads(msgspec.json.encode(event)) == permanent | body["data"]


def documented(name):
    """The names in each cell of the row that starts with this one."""
    [row] = re.findall(rf"(?m)^\| `{re.escape(name)}` \|.*", RECORD) or [""]
    return [set(re.findall(r"`(\w+)`", cell)) for cell in row.split("|")[2:4]]


def test_the_reference_gives_every_field_of_every_event_type():
    for name, cls in event_classes().items():
        facts = (header.get("facts", ()) for header, _ in released() if header["type"] == name)
        permanent = set(cls.permanent).union(*facts)
        assert documented(name) == [permanent, set(cls.__struct_fields__) - set(cls.permanent)], (
            name
        )


@pytest.mark.parametrize("cls", get_args(turnledger.Block), ids=lambda cls: cls.__name__)
def test_the_reference_gives_every_field_of_a_block(cls):
    fields = set(cls.__struct_fields__) - {"extra", "shape"}
    assert documented(cls.__struct_config__.tag)[0] == fields
