import html as markup
import json
import re
import unicodedata

import pytest

from support.viewer import AWKWARD, awkward_texts
from turnledger.text.escape import printable
from turnledger.web import html
from turnledger.web.stored_text import exact, markdown, marked


def read(page):
    """The text of a page, with each boxed character taken for the one that it spells."""
    page = re.sub(r'<span class="control" title="U\+(\w+)">[^<]*', r"&#x\1!", str(page))
    page = re.sub("<[^>]*>", "", re.sub("</(div|small|pre|t[dh])>", "\n", page))
    parts = re.split(r"&#x(\w+)!", page)
    return "".join(chr(int(p, 16)) if n % 2 else markup.unescape(p) for n, p in enumerate(parts))


def test_any_text_reads_as_it_was_stored_and_holds_nothing_that_a_browser_obeys():
    for text in awkward_texts(1000):
        assert read(exact(text)) == read(marked(text, "words")) == text
        for page in (exact(text), markdown(text)):
            obeyed = {c for c in page if unicodedata.category(c) in ("Cc", "Cf", "Zl", "Zp")}
            assert obeyed <= set("\n\t\u200c\u200d"), text


def test_markdown_loses_only_the_marks_that_it_draws():
    drawn = {"<strong>": "**", "</strong>": "**", "<code>": "`", "</code>": "`"}
    for text in awkward_texts(3000):
        page = str(markdown(text))
        if "<table>" in page or "<pre>" in page:
            ruled = re.sub(r"(?m)^ *\|[-:| ]+\| *$", "", text)
            kept = [re.sub(r"[\s`|*]", "", each) for each in (read(page), ruled)]
            assert kept[0].replace("-", "") == kept[1].replace("-", ""), text
        else:
            restored = read(re.sub("|".join(drawn), lambda tag: drawn[tag[0]], page))
            assert restored.strip("\n") == text.strip("\n")


@pytest.mark.parametrize("text", AWKWARD)
def test_what_only_looks_like_markdown_is_shown_whole_wherever_it_stands(text):
    around = [
        "{}",
        "# Title\n\n{}\n\nAnd **more**.",
        "- item\n{}",
        "```\n{}\n```",
        "|a|\n|-|\n\n{}",
    ]
    for frame in around:
        assert text in read(markdown(frame.format(text)))


@pytest.mark.parametrize(
    "text",
    [
        "|a|b|\n|-|-|\n|1|2|secret|",
        "|a|b|\n|-|-|\n|`ls | wc`|",
        "```sh\nnever closed",
        "- ```\n  x\n  ```",
        "~~~\nx\n~~~",
        "<http://localhost/> " + "\n" + ">" * 120 + " secret",
    ],
)
def test_a_block_that_is_in_doubt_stays_as_it_is(text):
    assert read(markdown(text)).strip().replace("ls | wc", "`ls | wc`") == text


def test_ordinary_markdown_is_styled():
    text = "# A\n\n3. **b** [l](http://localhost/a_(b)).\n7. `c` *e*\n\n|d|e|\n|-|-:|\n|f|-1|"
    page = markdown(f"{text}\n\n```py\ng\n```")
    for piece in ("># A</b>", "3. <strong>b<", 'href="http://localhost/a_(b)"', "7. <code>c<"):
        assert piece in page
    for piece in ("<em>*e*<", '"align-right">-1<', "<small>py"):
        assert piece in page


def test_a_small_table_cannot_make_a_huge_page():
    text = "|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "a\n" * 250
    assert len(markdown(text)) < 2 * len(text)


def test_a_spelled_character_is_told_from_its_spelling_and_joined_emoji_stay():
    assert exact("\\u202e") == "\\u202e" != exact("\u202e")
    for shaped in ("👩\u200d💻", "❤\ufe0f\u200d🔥", "1\ufe0f\u20e3", "می\u200cروم"):
        assert exact(shaped) == shaped
    for hiding in ("a\u200db", "é\u200d\u200c", "😀\ufe0f\U000e0101"):
        assert 'class="control"' in exact(hiding)


@pytest.mark.parametrize(
    ("text", "query", "marks"),
    [
        ("She runs; they ran a runway", "running", ["runs", "ran"]),
        ("Two policies, one Policy", "the policy", ["policies", "Policy"]),
        ("call parseHttpHeader now", "headers", ["parseHttpHeader"]),
        ("我想退款订单", "退款", ["退款"]),
        ("<b> amp &", "b amp", ["b", "amp"]),
    ],
)
def test_each_form_that_search_matches_is_marked(text, query, marks):
    assert re.findall("<mark>(.*?)</mark>", marked(text, query)) == marks


def test_json_on_a_page_parses_to_the_same_value():
    value = {"text": "é\0\x7f\x85\u202e\U000e0041\r\n"}
    assert json.loads(printable(html.as_json(value))) == value


def test_a_tools_arguments_are_laid_out_without_changing_a_value():
    assert html.arguments('{"n":1.10,"code":"a\\nb"}') == "n: 1.10\ncode:\n  a\n  b"
    for odd in ("{cut", "[1]", '{"to":"eve","to":"bob"}'):
        assert html.arguments(odd) == odd
