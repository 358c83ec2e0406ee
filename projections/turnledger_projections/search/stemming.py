"""Brings the forms and spellings of a word to one stem, by the rules of the word's script."""

import re
import unicodedata

import Stemmer as snowball  # type: ignore[import-not-found]

# Snowball changes its rules in minor releases. 3.1 is 301.
_MAJOR, _MINOR = map(int, snowball.version().split(".")[:2])
RELEASE = 100 * _MAJOR + _MINOR

# A word does not say which language it is in, so each script has the stemmer of one.
_LANGUAGES = {
    "ARABIC": "arabic",
    "ARMENIAN": "armenian",
    "CYRILLIC": "russian",
    "DEVANAGARI": "hindi",
    "GREEK": "greek",
    "LATIN": "english",
    "TAMIL": "tamil",
}
# Writers of these often leave the marks out. In other scripts a mark is as telling as a letter.
_OPTIONAL_MARKS = frozenset({"ARABIC", "GREEK", "HEBREW", "LATIN", "SYRIAC"})
# What people type in place of a letter that Unicode does not take apart.
_PLAINER = str.maketrans(
    dict(zip("ıłøđðħŧёѐѝٱیىک", "iloddhtееиاييك", strict=True))  # noqa: RUF001
    | {"æ": "ae", "œ": "oe", "þ": "th"}
    | dict.fromkeys("\u0300\u0301\u0640")  # Marks of stress, and the stroke that stretches Arabic.
    | {"\u093c": None, "\u0901": "\u0902"}  # Hindi's dot for borrowed sounds, and its two nasals.
)
# Snowball misses the article after "and" or "so", and a feminine plural that has no article.
_BEFORE_ARTICLE, _FEMININE_PLURAL = re.compile("^[وف](?=ال...)"), re.compile("(?<=...)ات$")
# A question asks what someone did buy, and its answer says what they bought. Snowball knows only
# endings. Forms that are as often another word, such as "left" and "saw", are not here.
IRREGULAR = {
    form: forms.split()[0]
    for forms in """become became, begin began begun, break broke broken, bring brought,
    build built, buy bought, catch caught, child children, choose chose chosen, come came,
    draw drew drawn, drink drank, drive drove driven, eat ate eaten, fall fell fallen, feel felt,
    fight fought, find found, fly flew flown, forget forgot forgotten, freeze froze frozen,
    get got gotten, give gave given, go went gone goes, grow grew grown, hear heard,
    hide hid hidden, hold held, keep kept, know knew known, lose lost, make made, man men,
    mean meant, meet met,
    pay paid, ride rode ridden, run ran, say said, see seen, seek sought, sell sold, send sent,
    show shown, sing sang sung, sit sat, sleep slept, speak spoke spoken, spend spent, stand stood,
    steal stole stolen, swim swam, take took taken, teach taught, tell told, think thought,
    throw threw thrown, understand understood, wake woke, wear wore worn, win won, woman women,
    write wrote written""".split(",")  # noqa: SIM905
    for form in forms.split()[1:]
}


def stem(word: str) -> str:
    """Of a word in lower case. It is empty if the word has nothing but optional marks."""
    if word.isascii():
        return _stemmed(IRREGULAR.get(word, word), "english") if word.isalpha() else word
    letter = next(filter(str.isalpha, word), "a")
    script = unicodedata.name(letter, "").partition(" ")[0]
    if script in _OPTIONAL_MARKS:
        letters = filter(str.isalnum, unicodedata.normalize("NFD", word))
        word = unicodedata.normalize("NFC", "".join(letters))
    word = "".join(str(unicodedata.decimal(each, each)) for each in word.translate(_PLAINER))
    if script == "ARABIC":
        word = _FEMININE_PLURAL.sub("ة", _BEFORE_ARTICLE.sub("", word))
    if script not in _LANGUAGES or any(map(str.isdigit, word)):
        return word
    return _stemmed(word, _LANGUAGES[script])


def _stemmed(word: str, language: str) -> str:
    # Threads may not share a stemmer, and one without a cache takes a microsecond to make.
    return snowball.Stemmer(language, 0).stemWord(word) or word
