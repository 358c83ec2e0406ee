"""What holds for every list of messages, and for every value given to `parse`."""

import copy
import re

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.strategies import hand_built, histories, json_values, wire_messages
from support.validators import problems
from turnledger_domain.errors import InvalidMessage
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import FORMATS, parse, render

seeded = settings(
    derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck)
)
each_format = pytest.mark.parametrize("format", FORMATS)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


@seeded
@given(histories)
def test_every_rendering_is_valid(messages):
    for format in FORMATS:
        assert problems(format, render(format, messages)) == []


@each_format
@seeded
@given(data=st.data())
def test_a_providers_own_history_renders_validly_and_then_stays_as_it_is(format, data):
    wire = data.draw(st.lists(wire_messages[format], max_size=8))
    body = render(format, [admit(message) for message in parse(format, wire)])
    assert problems(format, body) == []
    assert render(format, [admit(message) for message in parse(format, body)]) == body


@each_format
@seeded
@given(messages=st.lists(hand_built, max_size=6))
def test_a_hand_built_message_may_claim_an_origin(format, messages):
    claimed = [admit(msgspec.structs.replace(message, origin=format)) for message in messages]
    # The provider's own unknown parts are passed on, and the validator cannot judge them.
    assert [p for p in problems(format, render(format, claimed)) if "novel" not in p] == []


@seeded
@given(histories)
def test_changing_a_rendering_changes_no_message_and_no_later_rendering(messages):
    before = msgspec.json.encode(messages)
    for format in FORMATS:
        body = render(format, messages)
        expected = copy.deepcopy(body)
        for container in list(containers(body)):
            container.clear()
        assert msgspec.json.encode(messages) == before
        assert render(format, messages) == expected


@seeded
@given(histories, histories)
def test_later_turns_never_change_how_earlier_ones_were_rendered(earlier, later):
    # Unrelated ids, as an opaque call is paired with an output at any distance.
    later = [message for message in later if message.origin != "openai-responses"]
    later = [message for message in later if message.role != "tool"]
    earlier = [*earlier, Message.user("Go on.")]
    for format in FORMATS:
        first, second = render(format, earlier), render(format, earlier + later)
        for container in [*containers(first), *containers(second)]:
            if isinstance(container, dict):
                container.pop("cache_control", None)
        key = "input" if format == "openai-responses" else "messages"
        assert second[key][: len(first[key])] == first[key]
        assert second.get("system") == first.get("system")


@each_format
@seeded
@given(data=st.data())
def test_damaged_input_is_read_or_refused_by_its_place(format, data):
    wire = copy.deepcopy(data.draw(st.lists(wire_messages[format], min_size=1, max_size=2)))
    target = data.draw(st.sampled_from([found for found in containers(wire) if found]))
    key = data.draw(
        st.sampled_from(list(target if isinstance(target, dict) else range(len(target))))
    )
    if data.draw(st.booleans()):
        del target[key]
    else:
        target[key] = data.draw(json_values | st.sampled_from([b"x", float("nan"), {1: 2}, {3}]))
    try:
        messages = parse(format, wire)
    except InvalidMessage as error:
        assert re.match(r"(messages|input)\[[01]\]", str(error))
    else:
        admitted = [admit(message) for message in messages]
        for other in FORMATS:
            body = render(other, admitted)
            assert other == format or problems(other, body) == []
