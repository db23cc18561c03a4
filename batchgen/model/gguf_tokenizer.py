"""Builds the tokenizer that a GGUF file's header describes."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from batchgen.engine.models.quantized.gguf_config import unsupported_gguf

_SPACE = "▁"
_ENDINGS, _LEAD, _BLANKS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN = _ENDINGS + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_LLAMA3 = _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
)
# The file only names the pattern that splits text into words. None is GPT-2's.
_WORDS = {
    "gpt-2": None,
    "smollm": None,
    "qwen2": _QWEN,
    "deepseek-r1-qwen": _QWEN,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "tekken": _TEKKEN,
}


def gguf_tokenizer(metadata: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text of its tokenizer.json, and its tokenizer_config.json."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if own["model"] not in ("gpt2", "llama"):
        raise unsupported_gguf(f"its tokenizer is of the kind `{own['model']}`")
    tokens = own["tokens"]
    tokenizer = _byte_level(own) if own["model"] == "gpt2" else _sentencepiece(own)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
            for token, kind in zip(tokens, own["token_type"], strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN, TokenType.UNUSED)
        ]
    )
    named = {f"{x}_token": tokens[own[f"{x}_token_id"]] for x in ("bos", "eos") if f"{x}_token_id" in own}
    usually_adds = own["model"] == "llama" or _WORDS[own["pre"]] in (_LLAMA3, _TEKKEN)
    if "bos_token" in named and own.get("add_bos_token", usually_adds):
        first = {"id": "first", "ids": [own["bos_token_id"]], "tokens": [named["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[first])
    return tokenizer.to_str(), named | {"chat_template": metadata.get("tokenizer.chat_template")}


def _byte_level(own: Mapping[str, Any]) -> Tokenizer:
    if (name := own.get("pre")) not in _WORDS:
        raise unsupported_gguf(
            f"its tokenizer splits words as `{name}`, and not as one of {', '.join(_WORDS)}"
        )
    words, merges = _WORDS[name], [tuple(merge.split(" ")) for merge in own["merges"]]
    tokenizer = Tokenizer(
        models.BPE(_numbered(own["tokens"]), merges, ignore_merges=words in (_LLAMA3, _TEKKEN))
    )
    steps: list[Any] = [pre_tokenizers.Split(Regex(words), "isolated")] if words else []
    if name == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if words == _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not words))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(own: Mapping[str, Any]) -> Tokenizer:
    """It joins the two neighbours that make the piece with the best score, so every such pair is a merge."""
    tokens, scores, numbers = own["tokens"], own["scores"], _numbered(own["tokens"])
    pieces = [number for number, kind in enumerate(own["token_type"]) if kind == TokenType.NORMAL]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in (tokens[number] for number in sorted(pieces, key=lambda number: -scores[number]))
        for cut in range(1, len(piece))
        if piece[:cut] in numbers and piece[cut:] in numbers
    ]
    tokenizer = Tokenizer(models.BPE(numbers, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if own.get("add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}
