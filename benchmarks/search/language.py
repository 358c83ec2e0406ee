"""Generated text with the statistics of a real language: Zipf's law, inflections and topics."""

from collections.abc import Sequence
from itertools import accumulate, product
from random import Random

# The commonest words of English, roughly in order. Search drops some of them from a query.
COMMONEST = """the to and of a i in is that it you for this with on be not as are was have we can or
    if but at from so by will an all they do your my one what there has would like just about when
    no more which out up use then me some now also get time new should how been make need than only
    other them into these any see were had work could our first after did want because way where
    here know why who does say"""
FUNCTION_WORDS = COMMONEST.split()
_VOCABULARY, _TOPICS, _TOPIC_WORDS = 200_000, 2_000, 150
_ON_TOPIC = 0.15  # Of all the words in a message.
_SENTENCE, _BYTES_A_WORD = 14, 7.2


def zipf(count: int) -> list[float]:
    """Cumulative weights, for `Random.choices`."""
    return list(accumulate(1 / rank for rank in range(1, count + 1)))


class Language:
    def __init__(self) -> None:
        random = Random(0)
        self._words, self._weights = _vocabulary(random), zipf(_VOCABULARY)
        # A topic has some everyday words and some that are its own.
        low, high = len(FUNCTION_WORDS), _VOCABULARY - 1
        self._topics = [
            [self._words[int(low * (high / low) ** random.random())] for _ in range(_TOPIC_WORDS)]
            for _ in range(_TOPICS)
        ]
        self._popularity, self._within_topic = zipf(_TOPICS), zipf(_TOPIC_WORDS)

    def topic(self, random: Random) -> Sequence[str]:
        return random.choices(self._topics, cum_weights=self._popularity)[0]

    def text(self, random: Random, topic: Sequence[str], size: int) -> str:
        """Of about `size` bytes."""
        count = max(2, round(size / _BYTES_A_WORD))
        on_topic = round(count * _ON_TOPIC)
        words = random.choices(self._words, cum_weights=self._weights, k=count - on_topic)
        for word in random.choices(topic, cum_weights=self._within_topic, k=on_topic):
            words.insert(int(random.random() * len(words)), word)
        sentences = (" ".join(words[at : at + _SENTENCE]) for at in range(0, count, _SENTENCE))
        return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences)


def _vocabulary(random: Random) -> list[str]:
    """Commonest first. The rarer a word, the longer, and the likelier to be a name from code."""
    syllables = ["".join(letters) for letters in product("bdfgklmnprstv", "aeiou", ["", *"lnr"])]
    words, roots = dict.fromkeys(FUNCTION_WORDS), list[str]()
    while len(words) < _VOCABULARY:
        kind = random.random()
        if len(words) > 2_000 and kind < 0.1:
            a, b = random.sample(roots, 2)
            word = random.choice(
                [f"{a}_{b}", f"{a}{b.title()}", f"src/{a}/{b}.py", f"{a}-{kind:.4f}"]
            )
        elif len(words) > 200 and kind < 0.4:
            word = random.choice(roots) + random.choice(["s", "ed", "ing"])
        else:
            word = "".join(random.choices(syllables, k=2 if len(words) < 5_000 else 3))
            roots.append(word)
        words[word] = None
    return list(words)
