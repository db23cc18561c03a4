import random

import pytest

from batchgen.text.encoding import decode

WESTERN = [
    "id",
    "text",
    "café",
    "Zoë",
    "été",
    "“hi”",
    "5€",
    "£3",
    "ñ",
    "Größe",
    "007",
    "½",
    "–",
    "ÉÉ",
    "{{x}}",
    "°",
    "©",
    "œ",
]
OTHER = ["Привет", "你好", "😀", "مرحبا", "Ã©", "→→", "\x1b[0m", "coding:cp1252"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_short_and_odd_text_comes_back(encoding):
    rng = random.Random(encoding)
    words = WESTERN if encoding == "cp1252" else WESTERN + OTHER
    for _ in range(200):
        lines = (",".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(rng.choice([1, 2, 8])))
        text = "id,name,text\n" + "\n".join(lines)
        assert decode(text.encode(encoding), "the text") == text
