"""Which of a field's labels a cell means, when it is written another way."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

from batchgen.gold.scalars import as_text, read_number, read_truth


class LabelSpellings:
    def __init__(self, labels: Sequence[object]) -> None:
        self.texts = [as_text(label) for label in labels]
        self._ways: list[tuple[Callable[[str], object], dict[object, list[object]]]] = []
        for way in (str, _caseless, read_number, read_truth):
            index: dict[object, list[object]] = defaultdict(list)
            for text, label in zip(self.texts, labels, strict=True):
                if (key := way(text)) is not None:
                    index[key].append(label)
            if way is not read_truth or len(index) > 1:  # the `y` of the labels x, y and z is not a yes
                self._ways.append((way, index))

    def match(self, cell: object) -> object | None:
        """The one label with that text, else that text in any case, else that number or truth value."""
        text = as_text(cell)
        for way, index in self._ways:
            if found := index.get(way(text)):
                return found[0] if len(found) == 1 or way is str else None
        return None


def _caseless(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
