import base64
import json
import re
from random import Random
from uuid import UUID

import pytest

from turnledger_domain.tokens import estimate_tokens, fair_shares, shorten

PROSE = "Please move the invoices to the new system, and tell me if any of them fail. "
TEXTS = {
    "prose": PROSE * 10,
    "code": "def total(rows):\n    return sum(row.price * row.count for row in rows)\n\n" * 10,
    "json": json.dumps([{"id": n, "status": "open", "total": n * 3.25} for n in range(30)]),
    "digits": str(Random(1).getrandbits(2000)),
    "hex": Random(2).randbytes(300).hex(),
    "uuids": "\n".join(str(UUID(bytes=Random(n).randbytes(16))) for n in range(20)),
    "base64": base64.b64encode(Random(3).randbytes(900)).decode(),
    "chinese": "请把所有发票迁移到新系统。如果有失败的就告诉我。" * 10,
    "japanese": "請求書を新しいシステムに移して、失敗したら教えてください。" * 10,
    "korean": "청구서를 새 시스템으로 옮기고 실패하면 알려 주세요. " * 10,
    "russian": "Перенеси счета в новую систему и сообщи, если что-то пойдёт не так. " * 10,
    "emoji": "🎉🚀🧾🙂🦀" * 20,
    "padding": "name" + " " * 40 + "value\n" + "\n" * 40 + "end",
}
# What the cl100k_base tokenizer counts.
COUNTED = {
    "prose": 181,
    "code": 170,
    "json": 601,
    "digits": 201,
    "hex": 342,
    "uuids": 469,
    "base64": 870,
    "chinese": 220,
    "japanese": 290,
    "korean": 291,
    "russian": 290,
    "emoji": 280,
    "padding": 6,
}
COUNTERS = [estimate_tokens, len, lambda text: len(text) // 4, lambda text: len(text.split())]


@pytest.mark.parametrize("kind", TEXTS)
def test_the_estimate_is_near_a_real_count_and_leans_high(kind):
    assert 0.95 * COUNTED[kind] <= estimate_tokens(TEXTS[kind]) <= 1.5 * COUNTED[kind] + 10


def test_only_no_text_is_free():
    assert estimate_tokens("") == 0
    assert all(estimate_tokens(text) > 0 for text in ("a", " ", "\n", "\0", "\ud83d", "\U0010ffff"))


def test_one_character_repeated_is_not_taken_for_random_data():
    assert estimate_tokens("x" * 4000) == pytest.approx(1000, rel=0.05)


def test_a_huge_text_is_judged_by_all_its_parts():
    parts = [TEXTS["prose"], TEXTS["base64"], TEXTS["chinese"]]
    huge = "".join(part * 1000 for part in parts)
    assert estimate_tokens(huge) == pytest.approx(1000 * sum(map(estimate_tokens, parts)), rel=0.05)


def test_a_text_that_fits_is_not_shortened():
    assert shorten(PROSE, estimate_tokens(PROSE)) == PROSE


def test_a_shortened_text_keeps_both_ends_and_says_how_much_is_missing():
    text = f"BEGIN {PROSE * 200} END"
    short = shorten(text, 200)
    head, missing, tail = re.split(r" \[… (\d+) characters left out …\] ", short)
    assert head.startswith("BEGIN") and tail.endswith("END")
    assert len(head) + int(missing) + len(tail) == len(text)
    assert 190 <= estimate_tokens(short) <= 200


def test_with_no_room_for_the_marker_the_start_is_kept():
    assert shorten(PROSE, 6, len) == "Please"
    assert shorten(PROSE, 0) == shorten(PROSE, -1) == ""


@pytest.mark.parametrize("count", COUNTERS)
def test_a_shortened_text_always_fits(count):
    random = Random(4)
    for _ in range(150):
        text = "".join(random.sample(list(TEXTS.values()), 3))
        tokens = random.randrange(random.choice([20, 1500]))
        assert count(shorten(text, tokens, count)) <= tokens


def test_shortening_counts_a_huge_text_once():
    huge, seen = PROSE * 50_000, []
    shorten(huge, 1000, lambda text: seen.append(len(text)) or estimate_tokens(text))
    assert sum(seen) < 1.05 * len(huge)


def test_small_needs_are_met_and_large_ones_share_the_rest():
    assert fair_shares([500, 10, 900], 110) == [50, 10, 50]
    assert fair_shares([500, 500], 100, [3, 1]) == [75, 25]
