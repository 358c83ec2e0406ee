"""A team's own summarizer: any function from a request to text."""

import re

from turnledger import Ledger, Message, SummaryRequest


def orders_discussed(request: SummaryRequest) -> str:
    # request.text starts with the previous summary, so nothing drops out between compactions.
    orders = dict.fromkeys(re.findall(r"order \d+", request.text))
    return f"Discussed so far: {', '.join(orders) or 'no orders'}."


if __name__ == "__main__":
    with Ledger("memory://") as ledger:
        session = ledger.create()
        for number in (17, 18, 19):
            session.append(Message.user(f"Where is order {number}?"), Message.assistant("Posted."))
            session.compact(orders_discussed, keep_turns=1)
        print(session.context()[0].text)
