"""How many more rows run at once when the pages behind a sliding window are freed.

    python -m benchmarks.windows --prompt 4000

The engine runs a model that computes nothing, and has only the windows of a real one. Each row has 300 shared
tokens, then its own, and an answer of 100 to 300. Without freeing, the cache holds 28,000 tokens.
"""

import argparse
import json
import random
from typing import Any

import torch

from batchgen.engine.balance import Balance
from batchgen.engine.core import Engine
from batchgen.engine.pages import PAGE_SIZE, PagePool, pages_for
from batchgen.engine.request import AnyToken, Request
from batchgen.engine.scheduler import Limits
from benchmarks.admission import CACHE_TOKENS, SHARED_TOKENS

# The window, and the share of the layers that have it.
MODELS = {"Gemma 3": (1024, 5 / 6), "gpt-oss": (128, 1 / 2), "every layer": (2047, 1.0)}


class Idle:
    kernels_name, precision, state_bytes = "none", "none", 0

    def new_cache(self, *_: int) -> None:
        return None

    def forward(self, batch: Any, cache: None) -> torch.Tensor:
        return torch.zeros(len(batch.choosers), 2)

    def head(self, hidden: torch.Tensor, tokens: torch.Tensor | None) -> torch.Tensor:
        return hidden


def measure(windows: tuple[int, float] | None, prompt: int, rows: int) -> dict[str, float]:
    rng, guide, num_pages = random.Random(0), AnyToken(2), CACHE_TOKENS // PAGE_SIZE
    engine = Engine(Idle(), PagePool(num_pages, 2 * pages_for(prompt)), Limits(512, 192))
    engine.balance = Balance(num_pages, *windows) if windows else None
    requests = (
        Request([0] * SHARED_TOKENS + [row + 1] * (prompt - SHARED_TOKENS), guide, rng.randint(100, 300))
        for row in range(rows)
    )
    written, totals = sum(len(each.tokens) for each in engine.generate(requests)), engine.totals
    return {
        "rows_per_step": round(written / totals.steps, 1),
        "tokens_per_row": round(totals.computed_tokens / rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prompt", type=int, default=4000, help="its tokens")
    parser.add_argument("--rows", type=int, default=300)
    arguments = parser.parse_args()
    for name, windows in {"nothing freed": None, **MODELS}.items():
        print(json.dumps({"windows": name} | measure(windows, arguments.prompt, arguments.rows)), flush=True)


if __name__ == "__main__":
    main()
