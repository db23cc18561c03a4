"""Where an answer stands among listed values, which is what calibration keeps its priors by."""

from tests.grammar.driver import load

SIZES, MOODS = {"enum": ["big", "small"]}, {"enum": ["bad", "good"]}


def test_a_lists_items_share_a_place_and_a_tuples_do_not():
    listed, paired = load(schema={"items": SIZES}), load(schema={"prefixItems": [SIZES, MOODS]})
    first, second = b'["', b'["big", "'
    assert listed.open_labels(first) == listed.open_labels(second) == paired.open_labels(first)
    assert paired.open_labels(second).endings == (b'bad"', b'good"')
    assert paired.open_labels(second).place != paired.open_labels(first).place
