"""Notices a prompt that the server shortened in silence, as Ollama does."""

from collections.abc import Awaitable, Callable

_LEAST_CONTEXT = 64
_CONTEXT_STEP = 512
_SLACK = 8


class CutDetector:
    """A reply's count of prompt tokens is in doubt when it is well below our estimate, or is a usual size
    of context. The same prompt is then sent with more words: if the count stays, it was cut.
    """

    ADDED_WORDS = " and so on" * 16

    def __init__(self) -> None:
        self._usual_share = 0.8  # of the estimate. It falls for a tokenizer that needs fewer
        self._verdicts: dict[int, bool] = {}

    async def was_cut(
        self, counted: int, estimated: int, count_longer: Callable[[], Awaitable[int | None]]
    ) -> bool:
        is_low = counted + _LEAST_CONTEXT < estimated * self._usual_share
        is_round = counted > _SLACK and (counted + _SLACK) % _CONTEXT_STEP <= _SLACK
        if counted < _LEAST_CONTEXT or not (is_low or is_round):
            return False
        if counted not in self._verdicts:
            longer = await count_longer()
            self._verdicts[counted] = longer is not None and longer < counted + _SLACK
            if not self._verdicts[counted]:
                self._usual_share = min(self._usual_share, 0.9 * counted / estimated)
        return self._verdicts[counted]
