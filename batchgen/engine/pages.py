"""Which KV-cache page holds which tokens, and who is using it.

Pages are aligned to positions: a sequence's page `i` holds its tokens from `i * PAGE_SIZE`. Pages with
known contents form a tree, so that a path from the root spells a prefix that need not be computed again.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import AnyStr

PAGE_SIZE = 16

Tokens = tuple[int, ...]


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    for index, (left, right) in enumerate(zip(a, b, strict=False)):
        if left != right:
            return index
    return min(len(a), len(b))


def common_text_length(a: AnyStr, b: AnyStr) -> int:
    """By bisection, so that the comparing is done in C."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda last: not b.startswith(a[: last + 1]))


@dataclass(eq=False)
class Page:
    number: int
    users: int = 0
    parent: "Page | None" = field(default=None, repr=False)  # None while the page is not in the tree
    tokens: Tokens = ()
    children: dict[Tokens, "Page"] = field(default_factory=dict, repr=False)
    child_order: list[Tokens] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Match:
    """The longest known prefix: whole pages to share, then the start of one more page to copy."""

    whole: Sequence[Page] = ()
    partial: Page | None = None
    partial_length: int = 0

    @property
    def length(self) -> int:
        return len(self.whole) * PAGE_SIZE + self.partial_length


class PagePool:
    """Hands out pages by reference count, and keeps up to `max_idle` unused ones for their prefixes.

    Idle pages are dropped least recently used first. When prompts arrive sorted, that is also the order
    in which their prefixes die, so a small `max_idle` loses nothing and leaves most memory untouched.
    """

    def __init__(self, num_pages: int, max_idle: int | None = None) -> None:
        self.num_pages = num_pages
        self.max_idle = num_pages if max_idle is None else max_idle
        self._root = Page(number=num_pages)
        self._num_created = 0
        self._free: list[Page] = []
        # Oldest first. A page's users also use its ancestors, so children always precede their parents.
        self._idle: dict[Page, None] = {}

    @property
    def num_available(self) -> int:
        return self.num_pages - self._num_created + len(self._free) + len(self._idle)

    def match(self, tokens: Sequence[int]) -> Match:
        """The longest known prefix of `tokens`, short of the last one, whose logits will be needed."""
        whole: list[Page] = []
        parent = self._root
        while True:
            start = len(whole) * PAGE_SIZE
            wanted = tuple(tokens[start : min(start + PAGE_SIZE, len(tokens) - 1)])
            if len(wanted) < PAGE_SIZE or wanted not in parent.children:
                break
            parent = parent.children[wanted]
            whole.append(parent)
        # In sorted order, the child that shares most is one of the two neighbours.
        index = bisect_left(parent.child_order, wanted)
        neighbours = parent.child_order[max(index - 1, 0) : index + 1]
        length, nearest = max(
            ((common_length(wanted, other), other) for other in neighbours), default=(0, ())
        )
        return Match(whole, parent.children[nearest], length) if length else Match(whole)

    def allocate(self) -> Page:
        assert self.num_available
        if not self._free and self._num_created < self.num_pages:
            self._free.append(Page(self._num_created))
            self._num_created += 1
        elif not self._free:
            self._evict()
        page = self._free.pop()
        page.users = 1
        return page

    def share(self, page: Page) -> None:
        self._idle.pop(page, None)
        page.users += 1

    def publish(self, table: Sequence[Page], tokens: Sequence[int], first: int) -> None:
        """Record which of `tokens` each page from `first` on holds, unless another already does."""
        for index in range(first, len(table)):
            page, parent = table[index], table[index - 1] if index else self._root
            own = tuple(tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
            known_parent = parent is self._root or parent.parent is not None
            if known_parent and page.parent is None and own not in parent.children:
                page.parent, page.tokens = parent, own
                parent.children[own] = page
                insort(parent.child_order, own)

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            if page.users == 0 and page.parent is None:
                self._free.append(page)
            elif page.users == 0:
                self._idle[page] = None
        while len(self._idle) > self.max_idle:
            self._evict()

    def forget(self) -> None:
        """Drop every idle page's contents."""
        while self._idle:
            self._evict()

    def _evict(self) -> None:
        page = next(iter(self._idle))
        assert page.parent is not None and not page.children
        del self._idle[page]
        del page.parent.children[page.tokens]
        del page.parent.child_order[bisect_left(page.parent.child_order, page.tokens)]
        page.parent, page.tokens = None, ()
        self._free.append(page)
