"""What counts as the same word, and what a snippet shows."""

import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.conversation import user
from support.embedder import Topics
from turnledger import Ledger
from turnledger_projections.search import analyzer

HASH = "7e3564f09ab1c2d3e4f5061728394a5b6c7d8e9f"
FILLER = "Nothing here is of much note. " * 100

# Each text, with the queries that find it and no other.
FOUND_BY = {
    "मैंने किताबें पढ़ीं": ["किताब", "किताबों"],
    "यह काम कठिन है": ["काम"],
    "पानी कम है": ["कम"],
    "আমি বাংলায় গান গাই": ["গান"],
    "நான் புத்தகங்கள் வாங்கினேன்": ["புத்தகம்"],
    "ශ්‍රී ලංකාව": ["ශ්රී"],
    "قَرَأْتُ الْكِتَابَ": ["كتاب", "والكتاب", "كتـــاب", "کتاب"],
    "ألغيت الاجتماعات ٤٧١١": ["اجتماع", "اجتماعات", "4711"],
    "שָׁלוֹם עֲלֵיכֶם": ["שלום"],
    "Перенесём встречу на пятницу": ["пятница", "ПЕРЕНЕСЕМ", "встре\u0301ча"],  # noqa: RUF001
    "Купили елку": ["ёлка"],
    "Ένας καφές στην Αθήνα": ["καφες", "ΑΘΗΝΑ", "Αθήνας"],
    "Diyarbakır ve İstanbul": ["diyarbakir", "DİYARBAKIR", "istanbul"],  # noqa: RUF001
    "Łódź, Tromsø, Straße": ["lodz", "tromso", "STRASSE"],
    unicodedata.normalize("NFD", "Tiếng Việt"): ["viet", "Việt"],
    "ฉันกินข้าวที่บ้าน": ["ข้าว", "บ้าน"],
    "ต้มยำกุ้ง": ["ยำ", "กุ้ง"],
    "น้ำท่วม": ["น้ำ", "น้\u0e4d\u0e32"],
    "ខ្ញុំចូលចិត្តសៀវភៅ។": ["សៀវភៅ។"],
    "ទៅផ្សារ ។": ["ផ្សារ ។"],
    "养了一只猫、叫小白": ["猫", "我的猫叫什么名字"],
    "犬を飼う": ["犬が好き"],
    "책을 샀어요": ["책은"],
    "ज़रूरी हँसना": ["जरूरी", "हंसना"],
    "Маю п\u02bcять": ["п'ять"],
    "Пользуюсь Dockerом": ["docker"],  # noqa: RUF001
    "ｷｬﾝｾﾙ済み": ["キャンセル", "済"],
    "She bought two ponies": ["buy", "pony"],
    "Written in C#.": ["C#", "c#?"],
    "Ported to C++17": ["C++"],
    "Plain C, as ever": ["C"],
    "Then count++ and issue#12": ["count", "issue"],
    f"Reverted {HASH}": [HASH[:n] for n in (6, 7, 8, 11, 12, 20, 40)] + [HASH[:9].upper()],
    "Merged 1234567abcdef01": ["1234567"],
    "Tagged 94b78a4": ["94b78a4" + "0" * 33],
}


@pytest.mark.every_store
@pytest.mark.usefixtures("either_way")
def test_a_word_is_found_in_its_other_forms_and_finds_nothing_else(ledger):
    ledger.create().append(*map(user, FOUND_BY))
    expected = {query: [text] for text, queries in FOUND_BY.items() for query in queries}
    expected |= {"7e3564f1": [], "बारिश": [], "熊猫": [], "ม้า": []}
    assert {query: [hit.text for hit in ledger.search(query)] for query in expected} == expected


def test_a_snippet_shows_whatever_form_was_found(ledger):
    ledger.create().append(*(user(f"{FILLER}{text} {FILLER}") for text in FOUND_BY))
    for text, queries in FOUND_BY.items():
        for query in queries:
            assert text in ledger.search(query)[0].snippet, query


def test_a_snippet_shows_where_the_words_stand_together(ledger):
    ledger.create().append(user(f"Backups. {FILLER} Keys. {FILLER} We rotated the backup key."))
    assert ledger.search("rotating backups keys")[0].snippet.endswith("We rotated the backup key.")


def test_meaning_is_found_deep_in_a_long_message_and_its_snippet_starts_there():
    with Ledger("memory://", embedder=Topics()) as ledger:
        ledger.create().append(user(f"{FILLER[:900]}\n\n" * 4 + f"A pony came. {FILLER[:600]}"))
        assert ledger.search("horse")[0].snippet.startswith("…A pony came.")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(["a", "b" * 700, " ", "\n\n", ". ", "。", "/", "退" * 400])))
def test_excerpts_add_up_to_their_text(parts):
    text = "".join(parts * 3)
    assert "".join(analyzer.excerpts(text)) == text


@pytest.mark.parametrize(
    "word", ["dying", "skies", "happy", "sensibility", "Organization", "went", "getUserName"]
)
def test_a_word_matches_its_own_stem_however_much_the_stemmer_changed_it(word):
    found = analyzer.matches(f"- {word} -", analyzer.query_phrases(word))
    assert [(match.start, match.end) for match in found] == [(2, 2 + len(word))]


def test_threads_may_share_a_stemmer():
    texts = [("", f"{text} getUser{n} running{'x' * n}") for n, text in enumerate(FOUND_BY)]
    shared, alone = analyzer.Stemmer(), analyzer.Stemmer().passages(texts)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(shared.passages, [texts] * 16)) == [alone] * 16
