import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnledger_domain.errors import InvalidTranscript
from turnledger_domain.intake import admit
from turnledger_infrastructure.importers.reader import read_conversations

SAMPLES = Path(__file__).parents[4] / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="no samples beside the checkout")

TEXT = "café 😀 \u2028 \u2029 \x85 \0 \\u0000 \r\n"
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": [1, "é"]}}
CONVERSATIONS = {
    "openai-chat": [
        {"role": "user", "content": TEXT},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
    ],
    "anthropic": [
        {"role": "user", "content": [{"type": "text", "text": TEXT}]},
        {"role": "assistant", "content": [USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]},
    ],
    "events": [
        {"type": "user", "content": TEXT, "ts": 1234},
        {"type": "tool_use", "name": "f", "input": {"x": [1, "é"]}},
        {"type": "tool_result", "output": {"ok": True}},
    ],
}
LINE = '{"role": "user", "content": "hi"}\n'

each_format = pytest.mark.parametrize("entries", CONVERSATIONS.values(), ids=CONVERSATIONS)


def lines(entries, between="\n", **options):
    return between.join(json.dumps(entry, ensure_ascii=False, **options) for entry in entries)


@each_format
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_the_encoding_changes_nothing(read, entries, mark, encoding):
    assert read((mark + lines(entries)).encode(encoding)) == read(*entries)


@each_format
def test_the_layout_changes_nothing(read, entries):
    expected = read(*entries)
    for between in ["\r\n", "\n\n \t\n", "", " ", "\n\ufeff"]:
        assert read(f"\n{lines(entries, between)}\r\n\r\n") == expected
    assert read(lines(entries, indent=2)) == expected
    assert read(json.dumps(entries, indent="\t").replace("\n", "\r\n")) == expected


@each_format
@pytest.mark.parametrize("respell", [str.title, str.upper, " {} ".format])
def test_the_case_of_a_role_or_type_changes_nothing(read, entries, respell):
    key = "role" if "role" in entries[0] else "type"
    assert read([{**entry, key: respell(entry[key])} for entry in entries]) == read(entries)


@each_format
def test_separators_and_nul_in_text_are_kept_exactly(read, entries):
    assert read(lines(entries))[0].messages[0].text == TEXT


@each_format
def test_only_a_line_feed_counts_as_a_line(refusal, entries):
    assert refusal(lines(entries) + "\nnonsense").startswith("line 4: ")


@pytest.mark.parametrize("key", ["role", "type"])
def test_a_lone_surrogate_becomes_the_replacement_character(read, key):
    entry = {key: "user", "content": "cut \ud83d"}
    assert read(entry)[0].messages[0].text == "cut \ufffd"
    assert read(lines([entry]).encode("utf-16", "surrogatepass")) == read(entry)


def test_nan_outside_the_messages_does_no_harm(read):
    assert read(f'[{{"reward": NaN, "traj": [{LINE}]}}]') == read(LINE)


BAD_FILES = [
    ("", 1, "empty"),
    ("\ufeff \r\n\n", 1, "empty"),
    ("[]", 1, "no messages"),
    ('{"messages": []}', 1, "no messages"),
    ('{\n"messages": "hi"}', 2, "must be an array"),
    ('{"name": "a-package"}', 1, "Expected a message"),
    ("42", 1, "Expected a message"),
    ("User: hello", 1, "not valid JSON"),
    (LINE + "]", 2, "not valid JSON"),
    (f"[\n{LINE}{LINE}]", 1, "at line 3, column 1"),
    (LINE + '{"role": "user", }', 2, "not valid JSON"),
    (LINE + "// a note", 2, "not valid JSON"),
    (f"```json\n{LINE}```", 1, "not valid JSON"),
    (LINE + '{"role": "us', 2, "Unterminated string starting at line 2, column 10"),
    (LINE + '{"role": "us\n' + LINE, 2, "at line 2, column 13"),
    (LINE + '{"role": "user",\n\n' + LINE, 2, "at line 4, column 1"),
    (LINE + '{"role":\n\n', 2, "Expecting value"),
    (LINE + '{"role": "user",\n"content": "a:",\n"cont\\u0065nt": "b"}', 2, "'content' is rep"),
    (LINE + '{"role": "user", "content": "hi", "n": 1e999}', 2, "JSON has no inf"),
    (LINE + '{"role": "user",\n"n": ' + "9" * 5000 + "}", 2, "too many digits"),
    (LINE + '{"role": "user", "n": ' + "[" * 300 + "]" * 300 + "}", 2, "nested"),
    (LINE + "[" * 100_000, 2, "nested"),
    (LINE + "\0\0\0\0", 2, "not valid JSON"),
    (b"\xef\xbb\xbf" + LINE.encode() + b'"caf\xe9"', 2, "0xE9 is not valid UTF-8"),
    ((LINE + LINE).encode("utf-16")[:-1], 2, "not valid UTF-16"),
    (b"\x89PNG\r\n\x1a\n\0\0", 1, "binary"),
    (gzip.compress(LINE.encode()), 1, "compressed"),
]


@pytest.mark.parametrize(("data", "line", "cause"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_file_is_refused_with_its_line_and_cause(refusal, data, line, cause):
    error = refusal(data)
    assert error.startswith(f"line {line}: ")
    assert cause in error


@pytest.mark.parametrize("name", ["missing.json", ".", "nul\0.json"])
def test_a_path_that_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(InvalidTranscript) as caught:
        read_conversations(tmp_path / name)
    assert str(caught.value).startswith(f"{tmp_path / name} cannot be read: ")


@needs_samples
@pytest.mark.parametrize("format", ["anthropic", "openai-chat"])
def test_every_sample_is_read_in_its_own_format(format):
    found = [each for path in (SAMPLES / format).iterdir() for each in read_conversations(path)]
    assert {each.format for each in found} == {format}
    assert all(each.messages and not each.warnings for each in found)


@needs_samples
@pytest.mark.parametrize(("folder", "name"), [("claude-code", "Claude Code"), ("codex", "Codex")])
def test_every_coding_agent_sample_is_recognised(folder, name):
    paths = list((SAMPLES / folder).iterdir())
    assert paths
    for path in paths:
        with pytest.raises(InvalidTranscript, match=f"This is a {name}"):
            read_conversations(path)


WORDS = st.sampled_from(
    [
        *("role", "type", "content", "text", "id", "name", "input", "ts", "is_error", "error"),
        *("messages", "traj", "system", "user", "assistant", "tool", "function", "tool_calls"),
        *("tool_use", "tool_result", "thinking", "image", "source", "image_url", "", "\ud83d"),
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


def with_one_value_changed(draw, value):
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 7)) == 7:
        return draw(JSON)
    changed = value.copy()
    if isinstance(value, list):
        index = draw(st.integers(0, len(value) - 1))
        changed[index] = with_one_value_changed(draw, value[index])
    else:
        key = draw(st.sampled_from(list(value)) | WORDS)
        changed[key] = with_one_value_changed(draw, value.get(key))
    return changed


@st.composite
def mutated_files(draw):
    value = draw(st.sampled_from(list(CONVERSATIONS.values())))
    value = draw(st.sampled_from([value, {"messages": value}, [{"traj": value}]]))
    for _ in range(draw(st.integers(0, 2))):
        value = with_one_value_changed(draw, value)
    text = json.dumps(value, indent=draw(st.sampled_from([None, 1])))
    data = text.encode(draw(st.sampled_from(["utf-8", "utf-16"])))
    if draw(st.booleans()):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.binary(max_size=2)) + data[start + draw(st.integers(0, 20)) :]
    return data


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(data=mutated_files())
def test_a_mutated_file_gives_admitted_messages_or_a_clear_error(read, data):
    try:
        conversations = read(data)
    except InvalidTranscript as error:
        assert b"chat.json, line " in str(error).encode()
    else:
        assert conversations
        for conversation in conversations:
            assert conversation.messages
            assert conversation.messages == [admit(each) for each in conversation.messages]
