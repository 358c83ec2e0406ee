from turnledger.text.request_diff import compare_requests


def said(*texts, **params):
    return {**params, "messages": [{"role": "user", "content": text} for text in texts]}


def test_the_order_of_keys_is_no_difference():
    assert (
        compare_requests({"a": {"x": 1, "y": 2.0}, "b": 1}, {"b": 1, "a": {"y": 2, "x": 1}}) == []
    )


def test_the_first_message_that_differs_comes_before_each_parameter():
    found = compare_requests(said("a", "b", "c", seed=1), said("a", "B", "C", seed=True, top_p=1))
    assert [str(difference) for difference in found] == [
        'message 2 (user), content\n- "b"\n+ "B"',
        "seed\n- 1\n+ true",
        "top_p\n- (nothing)\n+ 1",
    ]
    assert [difference.message for difference in found] == [2, None, None]


def test_a_message_that_only_one_side_has_is_shown():
    (found,) = compare_requests(said("a"), said("a", "b"))
    assert str(found) == 'message 2 (user)\n- (nothing)\n+ {"role": "user", "content": "b"}'


def test_one_word_is_found_in_a_long_text():
    filler = "lorem ipsum\n" * 10_000
    (found,) = compare_requests(said(f"{filler}refund{filler}"), said(f"{filler}cancel{filler}"))
    assert "refund" in found.before
    assert "cancel" in found.after
    assert len(str(found)) < 250


def test_nothing_in_a_difference_acts_on_a_terminal():
    nasty = "\x1b[2J\x9b\u202e\n"
    (found,) = compare_requests(
        {"input": [{"type": nasty, nasty: "a"}]}, {"input": [{"type": nasty, nasty: nasty}]}
    )
    assert all(line.isprintable() for line in found[:3])
