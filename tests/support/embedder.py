import re

TOPICS = ["zebra horse pony", "refund money repay", "train rail locomotive", "alice"]


class Topics:
    """An embedder with one dimension for each topic."""

    def __init__(self, name="topics"):
        self.name, self.seen, self.failure = name, [], None

    def embed(self, texts):
        if self.failure:
            raise self.failure
        self.seen += texts
        words = [re.findall(r"\w+", text.lower()) for text in texts]
        return [[sum(map(said.count, topic.split())) for topic in TOPICS] for said in words]
