"""A model's tokens as the grammar sees them."""

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from batchgen.errors import JobError
from batchgen.grammar.decoding.matchers import new_matcher

Mask = NDArray[np.uint32]

_PLAIN = re.compile(r'[^"\\\x00-\x1f\x7f\ufffd]+')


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
            self._tokenizer = LLTokenizer(_verbatim(tokenizer_json), eos_token=sorted(self.end_tokens))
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
        self._plain_lengths: dict[int, int] = {}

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

    def plain_length(self, token: int) -> int:
        """The count of the token's characters if all are whole and need no escape in JSON, or else 0."""
        if (length := self._plain_lengths.get(token)) is None:
            text = self.decode([token]).decode(errors="replace")
            length = self._plain_lengths[token] = len(text) if _PLAIN.fullmatch(text) else 0
        return length

    def encode(self, text: bytes) -> list[int]:
        return self._without_control(self._tokenizer.tokenize_bytes(text))

    def decode(self, tokens: Sequence[int]) -> bytes:
        return self._tokenizer.decode_bytes(list(tokens))

    def matcher(self, lark: str) -> LLMatcher:
        return new_matcher(self._tokenizer, lark)

    def allowed(self, matcher: LLMatcher) -> Mask:
        usable = self._answer_mask if matcher.is_accepting() else self.text_mask
        words = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint32)[: len(usable)]
        return usable & (words if len(words) == len(usable) else np.pad(words, (0, len(usable) - len(words))))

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


def _verbatim(tokenizer_json: str) -> str:
    """The tokenizer without steps that change the text, since forced tokens must spell the forced bytes."""
    text = re.sub(
        r'"type"\s*:\s*"NFK?[CD]"', '"type": "Sequence", "normalizers": []', tokenizer_json.lstrip()
    )
    return re.sub(r'("ByteLevel"\s*,\s*"add_prefix_space"\s*:\s*)true', r"\1false", text)
