"""A model's tokens as the grammar sees them."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from batchgen.errors import JobError

Mask = NDArray[np.uint32]


class Vocabulary:
    """The tokens that an answer may use: known to both tokenizer and model, and not control tokens."""

    def __init__(
        self,
        tokenizer_json: str,
        *,
        end_tokens: Sequence[int],
        width: int,
        control_tokens: Sequence[int] = (),
    ) -> None:
        self.width = width
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < width)
        if not self.end_tokens:
            raise JobError("the model names no end token that it can write. Set `eos_token_id` in its config")
        try:
            self._tokenizer = LLTokenizer(tokenizer_json.lstrip(), eos_token=sorted(self.end_tokens))
        except ValueError as error:
            raise JobError(
                f"this model's tokenizer cannot be used with a grammar: {error}. "
                "Use a model with a byte-level or byte-fallback tokenizer.json"
            ) from error
        size = self._tokenizer.vocab_size
        control = {*control_tokens, *end_tokens, *filter(self._tokenizer.is_special_token, range(size))}
        self._ordinary = np.arange(max(size, width)) < min(size, width)
        self._ordinary[[token for token in control if 0 <= token < size]] = False
        self.text_mask = self.mask_of(np.flatnonzero(self._ordinary))
        self._answer_mask = self.text_mask | self.mask_of(sorted(self.end_tokens))

    def mask_of(self, tokens: Sequence[int] | NDArray[np.intp]) -> Mask:
        bits = np.zeros(-(-self.width // 32) * 32, dtype=np.bool_)
        bits[np.asarray(tokens, dtype=np.intp)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def tokens_in(self, mask: Mask) -> list[int]:
        words = np.flatnonzero(mask)
        rows, bits = np.nonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little").reshape(-1, 32))
        tokens: list[int] = (words[rows] * 32 + bits).tolist()
        return tokens

    def is_ordinary(self, token: int) -> bool:
        return bool(self._ordinary[token])

    def encode(self, text: bytes) -> list[int]:
        return self._without_control(self._tokenizer.tokenize_bytes(text))

    def decode(self, tokens: Sequence[int]) -> bytes:
        return self._tokenizer.decode_bytes(list(tokens))

    def matcher(self, lark: str) -> LLMatcher:
        return _matcher(self._tokenizer, lark)

    def allowed(self, matcher: LLMatcher) -> Mask:
        words = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint32)[: len(self._answer_mask)]
        if len(words) == len(self._answer_mask):
            return words & self._answer_mask
        mask = np.zeros_like(self._answer_mask)
        mask[: len(words)] = words & self._answer_mask[: len(words)]
        return mask

    def forced(self, matcher: LLMatcher) -> list[int]:
        return self._without_control(matcher.compute_ff_tokens())

    def _without_control(self, tokens: list[int]) -> list[int]:
        """The tokenizer makes a control token of a label such as `<|im_end|>`: spell that out instead."""
        if all(self._ordinary[token] for token in tokens):
            return tokens
        spelled = []
        for token in tokens:
            if self._ordinary[token]:
                spelled.append(token)
                continue
            for character in self.decode([token]).decode(errors="ignore"):
                spelled += filter(self.is_ordinary, self._tokenizer.greedy_tokenize(character))
        return spelled


def byte_matcher(lark: str) -> LLMatcher:
    """A matcher whose tokens 0 to 255 are the bytes, for work that needs no model."""
    return _matcher(LLTokenizer("byte"), lark)


def failure(matcher: LLMatcher) -> str:
    return matcher.get_error().strip().partition("\n")[0][:300]


def _matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    # The defaults suit a server that takes grammars from strangers, and turn away some real schemas.
    limits = LLParserLimits(
        max_items_in_row=30_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=5_000_000,
        step_max_items=500_000,
        verbose_errors=False,
    )
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
