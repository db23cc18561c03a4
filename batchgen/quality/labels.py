"""Which of a field's labels a value means, when it is written another way."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)


class Labels:
    def __init__(self, texts: Iterable[str]) -> None:
        self._by_text: dict[str, list[str]] = defaultdict(list)
        self._by_number: dict[Decimal | None, list[str]] = defaultdict(list)
        self._by_truth: dict[bool | None, list[str]] = defaultdict(list)
        for text in texts:
            self._by_text[text].append(text)
            self._by_number[_number(text)].append(text)
            self._by_truth[TRUTH.get(text.lower())].append(text)
        self._by_number.pop(None, None)
        self._by_truth.pop(None, None)
        if len(self._by_truth) < 2:  # the `y` of the labels x, y and z is not a yes
            self._by_truth.clear()

    def match(self, text: str) -> str | None:
        """The label with that text, else that number, else that truth value. None unless there is one."""
        found = (
            self._by_text.get(text)
            or self._by_number.get(_number(text))
            or self._by_truth.get(TRUTH.get(text.lower()), [])
        )
        return found[0] if len(found) == 1 else None


def _number(text: str) -> Decimal | None:
    with suppress(ArithmeticError):
        if "_" not in text and (number := Decimal(text)).is_finite():
            return number
    return None
