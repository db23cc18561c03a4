"""Moves the KV pages of prompts from one engine's cache into another's.

The receiver only gains a cached prefix, and then serves an ordinary request. So pages that are late, lost
or evicted cost their computation again, and never change an answer.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.core import Engine
from batchgen.engine.models.decoder import DecoderCache
from batchgen.engine.pages import PAGE_SIZE, Match, as_tokens, common_length, pages_for
from batchgen.engine.request import AnyToken, Request
from batchgen.errors import JobError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pages:
    """A prompt's pages from number `first` on, which hold its tokens up to `length`."""

    first: int
    length: int
    computed: int  # tokens that the sender computed for this prompt
    layout: str
    data: NDArray[np.uint8]  # [pages, bytes]

    @property
    def count(self) -> int:
        return len(self.data)


class Handoff:
    """One engine's end of the transfer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.keep_cache()  # a prompt's pages travel whole
        self._tensors = _by_page(engine)
        self._widths = [tensor[0].numel() * tensor.element_size() for tensor in self._tensors]
        self._layout = f"{engine.kernels} in {engine.precision}, {sum(self._widths)} bytes a page"
        self._promised = 0  # pages that the waiting sequences will claim
        # A prompt's pages lie idle between their arrival and its admission, and must not be dropped then.
        engine.scheduler.pool.max_idle = engine.scheduler.pool.num_pages

    @property
    def bytes_per_token(self) -> int:
        return sum(self._widths) // PAGE_SIZE

    def compute(self, prompts: Sequence[Sequence[int]], known: Sequence[int]) -> dict[int, Pages]:
        """Each prompt's pages, by its index, less those that it shares with the one before or `known`."""
        firsts = [common_length(a, b) // PAGE_SIZE for a, b in zip([known, *prompts], prompts, strict=False)]
        requests = {Request(prompt, AnyToken(2), 1): n for n, prompt in enumerate(prompts) if prompt}
        parcel = {}
        for completion in self._engine.generate(requests):  # no step runs before the next is asked for
            index, prompt = requests[completion.request], completion.request.prompt
            # `match` stops short of the last token, so one more makes it cover the whole prompt.
            match = self._engine.scheduler.pool.match(as_tokens([*prompt, 0]))
            pages = [*match.whole, *([] if match.partial is None else [match.partial])][firsts[index] :]
            if pages:
                computed = max(0, len(prompt) - 1 - completion.num_shared)
                parcel[index] = Pages(firsts[index], match.length, computed, self._layout, self._read(pages))
        return parcel

    def has_room(self, prompt: Sequence[int]) -> bool:
        """Whether a prompt's pages can come in without pushing out those of one that is still waiting."""
        scheduler = self._engine.scheduler
        if not scheduler.waiting:
            self._promised = 0
        needed = self._promised + self._claim(prompt) + len(scheduler.running)
        return needed <= scheduler.pool.num_available or not (scheduler.waiting or scheduler.running)

    def adopt(self, prompt: Sequence[int], pages: Pages) -> bool:
        """Adds the pages to the cache, unless those before them are gone or there is no room."""
        if pages.layout != self._layout:
            log.warning(
                "Pages from %s are of no use to %s, so prompts are computed twice.",
                pages.layout,
                self._layout,
            )
            return False
        pool = self._engine.scheduler.pool
        self._promised += self._claim(prompt)
        tokens = as_tokens([*prompt[: pages.length], 0])
        table = pool.match(tokens).whole
        have, stop = len(table), pages_for(pages.length)
        if have < pages.first or stop - have + pool.count_idle(Match(table)) > pool.num_available:
            return False
        pool.hold(table)
        pool.extend(table, stop)
        self._write(table[have:], pages.data[have - pages.first :])
        pool.publish(table, tokens, have, pages.length)
        pool.release(table)
        return True

    def _claim(self, prompt: Sequence[int]) -> int:
        """Its pages that no sequence uses yet, a copy of the last, and the scheduler's spare."""
        pool = self._engine.scheduler.pool
        whole = pool.match(as_tokens(prompt)).whole
        return pages_for(len(prompt)) - len(whole) + pool.count_idle(Match(whole)) + 2

    def _read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        numbers = self._numbers(pages)
        parts = [tensor[numbers].flatten(1).contiguous().view(torch.uint8) for tensor in self._tensors]
        return torch.cat(parts, dim=1).cpu().numpy()

    def _write(self, pages: Sequence[int], data: NDArray[np.uint8]) -> None:
        if not pages:
            return
        numbers = self._numbers(pages)
        with torch.inference_mode():
            parts = torch.tensor(data, device=numbers.device).split(self._widths, dim=1)
            for tensor, part in zip(self._tensors, parts, strict=True):
                tensor[numbers] = part.view(tensor.dtype).unflatten(1, tensor.shape[1:])

    def _numbers(self, pages: Sequence[int]) -> Tensor:
        return torch.tensor(list(pages), device=self._tensors[0].device)


def _by_page(engine: Engine) -> list[Tensor]:
    """Views of every layer's keys and values, with the pages along the first axis."""
    cache = engine.cache
    if not isinstance(cache, DecoderCache) or cache.recurrences:
        raise JobError(
            "`cluster.prefill_workers`: this model keeps more than pages of keys and values for a prompt, "
            "as hybrid models do, and only those can be moved. Remove it."
        )
    model: Any = engine.model
    layers: list[Any] = list(cache.attention.values())
    # Each set of kernels has its own layout, in which the pages' axis is the one that grows with them.
    small, large = (model.kernels.attention(layers[0].heads, count) for count in (1, 2))
    views = []
    for name in ("keys", "values"):
        sizes = zip(getattr(small, name).shape, getattr(large, name).shape, strict=True)
        axis = [a != b for a, b in sizes].index(True)
        views += [getattr(layer, name).movedim(axis, 0) for layer in layers]
    return views
