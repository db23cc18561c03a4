"""A model's tokens as the grammar sees them."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from batchgen.errors import JobError
from batchgen.grammar.decoding.matchers import new_matcher
from batchgen.grammar.decoding.spellings import Spellings
from batchgen.grammar.detours import Offer

Mask = NDArray[np.uint32]

_PLAIN = re.compile(r'[^"\\\x00-\x1f\x7f\ufffd]+')
# ASCII without `|` is spelled alike as an ordinary token. A placeholder such as `<unused0>` is no text.
_MARKUP = re.compile(r"<(?!unused\d)[!-{}~]*>")
_CHANGES_TEXT = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Strip", "StripAccents", "Nmt", "Precompiled"}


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
            definition = _verbatim(tokenizer_json, {*control_tokens, *end_tokens})
            self._tokenizer = LLTokenizer(definition, eos_token=sorted(self.end_tokens))
        except ValueError as error:
            raise JobError(
                f"this model's tokenizer cannot be used with a grammar: {error}. "
                "Use a model with a byte-level or byte-fallback tokenizer.json"
            ) from error
        size = self._tokenizer.vocab_size
        control = {*control_tokens, *end_tokens, *filter(self._tokenizer.is_special_token, range(size))}
        self._ordinary = np.arange(max(size, width)) < min(size, width)
        self._ordinary[[token for token in control if 0 <= token < size]] = False
        self._unusual = frozenset(np.flatnonzero(~self._ordinary).tolist())
        bits = np.pad(self._ordinary[:width], (0, -width % 32))
        self.text_mask: Mask = np.packbits(bits, bitorder="little").view(np.uint32)
        self._end_mask = self.mask_of(sorted(self.end_tokens))
        self._answer_mask = self.text_mask | self._end_mask
        tokenizer = self._tokenizer
        self.piece: Callable[[int], bytes] = cache(lambda token: tokenizer.decode_bytes([token]))
        self._offered: dict[Offer, Mask] = {}
        self._plain_lengths: dict[int, int] = {}

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        """Quick for a few tokens, since a row's rule needs one at each step."""
        bits = bytearray(-(-self.width // 32) * 4)
        for token in tokens:
            bits[token >> 3] |= 1 << (token & 7)
        return np.frombuffer(bits, np.uint32)

    def tokens_in(self, mask: Mask) -> list[int]:
        words = np.flatnonzero(mask)
        rows, bits = np.nonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little").reshape(-1, 32))
        tokens: list[int] = (words[rows] * 32 + bits).tolist()
        return tokens

    def offered(self, offer: Offer) -> Mask:
        if len(begun := offer.begun) > 1:  # after a character's second byte, only the count of bytes matters
            offer = offer._replace(begun=(b"\xe2\x80" if begun[0] < 0xF0 else b"\xf0\x9f\x98")[: len(begun)])
        if (mask := self._offered.get(offer)) is None:
            # A match is optional, or llguidance would allow only one split of the bytes that all start with.
            matcher = self.matcher(f"start: /({offer.regex})?/")
            matcher.consume_tokens(self._by_bytes(offer.begun))
            mask = self.allowed(matcher) & self.text_mask
            mask = self._offered[offer] = mask | self._end_mask if offer.may_end else mask
            mask.flags.writeable = False
        return mask

    def with_first_tokens(self, mask: Mask, pieces: Collection[bytes]) -> Mask:
        """`mask`, and the token that starts each piece. The empty piece stands for the end tokens."""
        wider = mask | self._end_mask if b"" in pieces else mask.copy()
        for token in (token for piece in pieces for token in self.encode(piece)[:1]):
            wider[token >> 5] |= 1 << (token & 31)
        return wider

    def is_ordinary(self, token: int) -> bool:
        return bool(self._ordinary[token])

    def plain_length(self, token: int) -> int:
        """The count of the token's characters if all are whole and need no escape in JSON, or else 0."""
        if (length := self._plain_lengths.get(token)) is None:
            text = self.piece(token).decode(errors="replace")
            length = self._plain_lengths[token] = len(text) if _PLAIN.fullmatch(text) else 0
        return length

    def encode(self, text: bytes) -> list[int]:
        """Tokens that spell `text` as it is, less any byte for which the model has no token."""
        tokens = self._without_control(self._tokenizer.tokenize_bytes(text)) if text else []
        return tokens if self.decode(tokens) == text else self._by_bytes(text)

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

    @cached_property
    def spellings(self) -> Spellings:
        return Spellings((self.decode([token]), token) for token in self.tokens_in(self.text_mask))

    def _by_bytes(self, text: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        spelled = {byte: self._tokenizer.greedy_tokenize(chr(byte)) for byte in range(0x80)}
        spelled |= {byte: self._tokenizer.tokenize_bytes(bytes([byte])) for byte in range(0x80, 0xF5)}
        return {byte: tokens[0] for byte, tokens in spelled.items() if tokens}

    def _without_control(self, tokens: list[int]) -> list[int]:
        """The tokenizer makes a control token of a label such as `<|im_end|>`: spell that out instead."""
        if self._unusual.isdisjoint(tokens):
            return tokens
        spelled = []
        for token in tokens:
            if self._ordinary[token]:
                spelled.append(token)
                continue
            for character in self.decode([token]).decode(errors="ignore"):
                spelled += filter(self.is_ordinary, self._tokenizer.greedy_tokenize(character))
        return spelled


def has_token(mask: Mask | None, token: int) -> bool:
    return mask is not None and bool(mask.item(token >> 5) >> (token & 31) & 1)


def _verbatim(tokenizer_json: str, control: Collection[int]) -> str:
    """The tokenizer without steps that change the text, since forced tokens must spell the forced bytes."""
    definition = json.loads(tokenizer_json)
    definition |= {"truncation": None, "padding": None}
    definition["normalizer"] = _without_changes(definition.get("normalizer"))
    definition["pre_tokenizer"] = _without_changes(definition.get("pre_tokenizer"))
    # llguidance takes any added token in angle brackets for a control token, such as Gemma's `<table>`.
    vocabulary = definition.get("model", {}).get("vocab")
    known = vocabulary if isinstance(vocabulary, dict) else {}
    definition["added_tokens"] = [
        token | {"lstrip": False, "rstrip": False}
        for token in definition.get("added_tokens", [])
        if token.get("special")
        or token["id"] in control
        or not (_MARKUP.fullmatch(token["content"]) and known.get(token["content"]) == token["id"])
    ]
    return json.dumps(definition)


def _without_changes(step: dict[str, Any] | None) -> dict[str, Any] | None:
    if step is None or step["type"] in _CHANGES_TEXT:
        return None
    for key in step.keys() & {"normalizers", "pretokenizers"}:
        step[key] = list(filter(None, map(_without_changes, step[key])))
    return step | {"add_prefix_space": False} if step["type"] == "ByteLevel" else step
