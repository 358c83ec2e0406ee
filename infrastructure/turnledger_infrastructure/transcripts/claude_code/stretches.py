"""Divides a file into stretches of lines, each with its responses and their results whole.

What one stretch adds to a context does not depend on the others. So contexts can share what they
begin with, and a rewind costs only what it changes.
"""

from collections.abc import Iterator

from turnledger_infrastructure.transcripts.claude_code.nodes import Node
from turnledger_infrastructure.transcripts.claude_code.tree import Tree


def stretches(tree: Tree, trailing: dict[str, list[Node]]) -> list[int]:
    """The number of each line's stretch, by the line's order."""
    tied_until = list(range(len(tree.nodes)))
    for group in _ties(tree, trailing):
        orders = [node.order for node in group]
        tied_until[min(orders)] = max(tied_until[min(orders)], *orders)
    numbers, number, end = [], 0, 0
    for order, until in enumerate(tied_until):
        number, end = number + (order > end), max(end, until)
        numbers.append(number)
    return numbers


def _ties(tree: Tree, trailing: dict[str, list[Node]]) -> Iterator[list[Node]]:
    for node in tree.nodes:
        results = (line for found in (node.results or {}).values() for line, _ in found)
        first = node.response[:1] if node.response else ()
        yield [node, tree.by_uuid[node.uuid], *first, *results, *trailing.get(node.uuid, ())]
