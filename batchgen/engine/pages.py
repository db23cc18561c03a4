"""Which KV-cache page holds which tokens, and who is using it.

Pages are aligned to positions: a sequence's page `i` holds its tokens from `i * PAGE_SIZE`. Pages with
known contents form a tree, so that a path from the root spells a prefix that need not be computed again.

Nothing here walks a shared prefix. A page in use holds the one before it, so a sequence holds only its last,
and a search starts from where the prompt parts from the previous one.
"""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import AnyStr, NamedTuple, TypeAlias

PAGE_SIZE = 16
TOKEN_BYTES = 4
_PAGE_BYTES = PAGE_SIZE * TOKEN_BYTES
_ROOT = -1

# Arrays are copied and compared as plain memory, and the garbage collector does not look into them.
Tokens: TypeAlias = "array[int]"
Table: TypeAlias = "array[int]"  # a sequence's pages, by number


def as_tokens(tokens: Iterable[int]) -> Tokens:
    return array("I", tokens)


def no_pages() -> Table:
    return array("i")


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


def common_blocks(a: bytes | bytearray, b: bytes | memoryview, size: int, most: int) -> int:
    """A count of leading blocks that both have. It falls short of `most` by at most twice what it must."""
    view, stride = memoryview(b), 1
    while most and not a.startswith(view[: most * size]):
        most, stride = max(0, most - stride), 2 * stride
    return most


class Match(NamedTuple):
    """The longest known prefix: whole pages to share, then the start of one more page to copy."""

    whole: Table
    partial: int | None = None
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
        self.num_available = num_pages  # free or idle
        # For each page that was ever used.
        self._users: list[int] = []
        self._before: list[int] = []
        self._contents: list[bytes] = []  # empty while the page is not in the tree
        self._tree: dict[tuple[int, bytes], int] = {}  # by the page before, and the contents
        self._children: dict[int, list[bytes]] = {}  # their contents, sorted
        self._free: list[int] = []
        self._idle = OrderedDict[int, None]()  # oldest first, and so children before their parents
        self._trail, self._trail_tokens = no_pages(), bytearray()  # of the last match

    def match(self, tokens: Tokens) -> Match:
        """The longest known prefix of `tokens`, short of the last one, whose logits will be needed."""
        trail, last, tree = self._trail, self._trail_tokens, self._tree
        most = min(len(trail), (len(tokens) - 1) // PAGE_SIZE)
        del trail[common_blocks(last, memoryview(tokens).cast("B"), _PAGE_BYTES, most) :]
        last[len(trail) * _PAGE_BYTES :] = data = tokens[len(trail) * PAGE_SIZE :].tobytes()
        parent, start, end = trail[-1] if trail else _ROOT, 0, len(data) - TOKEN_BYTES
        while start + _PAGE_BYTES <= end:
            if (page := tree.get((parent, data[start : start + _PAGE_BYTES]))) is None:
                break
            trail.append(parent := page)
            start += _PAGE_BYTES
        # In sorted order, the child that shares most is one of the two neighbours.
        wanted, children = data[start : min(start + _PAGE_BYTES, end)], self._children.get(parent, ())
        index, length, nearest = bisect_left(children, wanted), 0, b""
        for other in children[max(index - 1, 0) : index + 1]:
            if (same := _common_tokens(wanted, other)) > length:
                length, nearest = same, other
        return Match(trail[:], tree[parent, nearest] if length else None, length)

    def count_idle(self, match: Match) -> int:
        """How many of the available pages it takes to hold the match."""
        page = match.partial if match.partial is not None else match.whole[-1] if match.whole else _ROOT
        count = 0
        while page in self._idle:
            page, count = self._before[page], count + 1
        return count

    def extend(self, table: Table, length: int) -> None:
        """Adds new pages to a table that the caller holds, until it has `length`."""
        last = table[-1] if table else _ROOT
        for _ in range(length - len(table)):
            assert self.num_available
            if not self._free and len(self._users) < self.num_pages:
                self._free.append(len(self._users))
                self._users.append(0)
                self._before.append(_ROOT)
                self._contents.append(b"")
            elif not self._free:
                self._evict()
            page = self._free.pop()
            self._users[page], self._before[page] = 1, last  # the hold on `last` is now this page's
            self.num_available -= 1
            table.append(last := page)

    def hold(self, pages: Sequence[int]) -> None:
        """Keeps the last of `pages`, and with it all those before it, until `release`."""
        page, users = pages[-1] if pages else _ROOT, self._users
        while page != _ROOT:
            users[page] += 1
            if users[page] > 1:
                return
            del self._idle[page]
            self.num_available -= 1
            page = self._before[page]

    def release(self, pages: Sequence[int]) -> None:
        page, users = pages[-1] if pages else _ROOT, self._users
        while page != _ROOT:
            users[page] -= 1
            if users[page]:
                break
            if self._contents[page]:
                self._idle[page] = None
            else:
                self._recycle(page)
            self.num_available += 1
            page = self._before[page]
        while len(self._idle) > self.max_idle:
            self._evict()

    def publish(self, table: Table, tokens: Tokens, first: int, stop: int) -> None:
        """Record which tokens, up to `stop`, each page from `first` on holds, unless another already does."""
        parent, data = table[first - 1] if first else _ROOT, tokens[first * PAGE_SIZE : stop].tobytes()
        if first and not self._contents[parent]:
            return
        for start in range(0, len(data), _PAGE_BYTES):
            page, own = table[first + start // _PAGE_BYTES], data[start : start + _PAGE_BYTES]
            if not self._contents[page]:
                if self._tree.setdefault((parent, own), page) != page:
                    return
                self._contents[page] = own
                insort(self._children.setdefault(parent, []), own)
            parent = page

    def withdraw(self, page: int) -> None:
        """Takes a page out of the tree, with all that follow it. Those in use stay with their users."""
        branch = [page]
        for each in branch:
            branch += [self._tree[each, child] for child in self._children.get(each, ())]
        for each in reversed(branch):
            self._unlist(each)
            if not self._users[each]:
                del self._idle[each]
                self._recycle(each)

    def forget(self) -> None:
        """Drop every idle page's contents."""
        while self._idle:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        self._unlist(page)
        self._recycle(page)

    def _unlist(self, page: int) -> None:
        assert page not in self._children
        parent, own = self._before[page], self._contents[page]
        del self._tree[parent, own]
        if len(siblings := self._children[parent]) > 1:
            del siblings[bisect_left(siblings, own)]
        else:
            del self._children[parent]
        self._contents[page] = b""
        if self._trail and self._trail[-1] == page:
            self._trail.pop()

    def _recycle(self, page: int) -> None:
        self._free.append(page)


def _common_tokens(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return (8 * size - difference.bit_length()) // (8 * TOKEN_BYTES)
