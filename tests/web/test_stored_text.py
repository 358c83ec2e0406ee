import json
import re

import pytest

from turnledger.text.escape import printable
from turnledger.web import html
from turnledger.web.html import markdown


@pytest.mark.parametrize(
    "text",
    [
        "|a|b|\n|-|-|\n|1|2|secret|",
        "```sh secret\nls\n```",
        "[a](http://localhost/éééééé 'secret')",
        "![a](http://localhost/ 'secret')",
        "[](http://localhost/secret)",
        "<http://localhost/> " + "\n" + ">" * 120 + " secret",
    ],
)
def test_markdown_hides_no_word(text):
    assert "secret" in re.sub("<[^>]*>", "", markdown(text))


def test_ordinary_markdown_is_rendered_and_keeps_its_numbers():
    text = "# A\n\n3. [**b**](http://localhost/é)\n7. `c`\n\n|d|e|\n|-|-|\n|f|\n\n```py\ng\n```"
    page = markdown(f"{text}\n<http://localhost/%41> ![h](http://localhost/) ~~i~~\n\n    j")
    for tag in ("<h4>", '<li value="7">', 'href="http://localhost/é"', "<table>", "<small>py"):
        assert tag in page


def test_a_small_table_cannot_make_a_huge_page():
    text = "|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "a\n" * 250
    assert len(markdown(text)) < 2 * len(text)


def test_invisible_characters_are_spelled_out_and_joined_emoji_are_not():
    assert "a\\U000e0041\\u200b 👩\u200d💻" in markdown("a\U000e0041\u200b 👩\u200d💻")


def test_json_on_a_page_parses_to_the_same_value():
    value = {"text": "é\0\x7f\x85\u202e\U000e0041\r\n"}
    assert json.loads(printable(html.as_json(value))) == value


def test_a_tools_arguments_are_laid_out_without_changing_a_value():
    assert html.arguments('{"n":1.10,"code":"a\\nb"}') == "n: 1.10\ncode:\n  a\n  b"
    for odd in ("{cut", "[1]", '{"to":"eve","to":"bob"}'):
        assert html.arguments(odd) == odd
