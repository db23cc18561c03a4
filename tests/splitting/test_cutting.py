"""Here a token is a character."""

import random

import pytest

from batchgen.splitting.cutting import cut


def pieces(text, size, overlap=0):
    overlaps = (lambda piece: len(piece) <= overlap) if overlap else None
    return [text[start:end] for start, end in cut(text, lambda piece: len(piece) <= size, overlaps)]


@pytest.mark.parametrize(
    ("text", "size", "expected"),
    [
        ("", 5, [""]),
        (" Fits. ", 7, [" Fits. "]),
        ("One.\n\nTwo. Three.\r\n\r\nFour.", 14, ["One.", "Two. Three.", "Four."]),
        ("Title\n\nOne is here. Two is\nhere. End.", 28, ["Title\n\nOne is here.", "Two is\nhere. End."]),
        ('"Go." It is 3.5 m, e.g. far away', 27, ['"Go."', "It is 3.5 m, e.g. far away"]),
        ("a b\nc d e f", 8, ["a b", "c d e f"]),
        ("no marks at all", 10, ["no marks", "at all"]),
        ("今日は晴れ。「明日は雨！」そうです。", 9, ["今日は晴れ。", "「明日は雨！」", "そうです。"]),
        ("यह घर है। वह पेड़ है।", 15, ["यह घर है।", "वह पेड़ है।"]),
        ("e\u0301" * 3, 3, ["e\u0301"] * 3),
    ],
)
def test_the_best_boundary_is_taken(text, size, expected):
    assert pieces(text, size) == expected


def test_a_long_text_that_fits_stays_whole():
    text = "One more.\n\n" * 5000
    assert pieces(text, len(text)) == [text]


def test_an_overlap_starts_at_a_sentence_or_else_a_word():
    assert pieces("One is here. Two. Three is.", 18, 7) == ["One is here. Two.", "Two. Three is."]
    assert pieces("aa bb cc dd ee ff", 12, 4) == ["aa bb cc dd", "dd ee ff"]


def test_pieces_fit_move_on_and_lose_nothing():
    generator = random.Random(0)
    parts = ["word", "Word", " ", " ", ". ", "\n", "\n\n", "。", "語", "x" * 50, " " * 50, "👩‍👩‍👧"]
    for _ in range(300):
        text = "".join(generator.choices(parts, k=generator.randrange(1, 80)))
        size = generator.randrange(1, 90)
        overlap, done = generator.randrange(size), 0
        for start, end in cut(text, lambda t, n=size: len(t) <= n, lambda t, n=overlap: len(t) <= n):
            assert end - start <= size and done < end and done - start <= overlap
            assert not text[done:start].strip()
            done = end
        assert not text[done:].strip()
