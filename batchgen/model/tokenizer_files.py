"""Gets one complete tokenizer.json out of whichever tokenizer files a model has."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from batchgen.errors import JobError
from batchgen.model.checkpoint import OLDER_TOKENIZER_FILES, Checkpoint, Note
from batchgen.model.stamps import ModelChanged

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_Tokens = list[dict[str, Any]]


def tokenizer_definition(checkpoint: Checkpoint, identity: str, *, trust_remote_code: bool) -> str:
    definition = checkpoint.text("tokenizer.json")
    if definition is None:
        return _converted(checkpoint, identity, trust_remote_code)
    return _with_added_tokens(
        definition, checkpoint.json("tokenizer_config.json").get("added_tokens_decoder") or {}
    )


def _with_added_tokens(definition: str, listed: Mapping[str, Any]) -> str:
    """Some publishers add tokens, such as `<think>`, to tokenizer_config.json alone."""

    def with_listed(added: _Tokens) -> _Tokens:
        more, last = [], max(token["id"] for token in added)
        while (token := listed.get(str(last := last + 1))) is not None:  # the library numbers them in order
            flags = {flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS}
            more.append({"id": last, "content": token["content"]} | flags)
        return added + more

    return _change_added_tokens(definition, with_listed)


def _change_added_tokens(definition: str, change: Callable[[_Tokens], _Tokens]) -> str:
    # Parsing the whole file takes long, and its added tokens come first.
    before, found, rest = definition.partition('"added_tokens":')
    try:
        added, end = json.JSONDecoder().raw_decode(rest := rest.lstrip())
    except ValueError:
        return definition
    if not added or (changed := change(added)) == added:
        return definition
    return before + found + json.dumps(changed) + rest[end:]


def _converted(checkpoint: Checkpoint, identity: str, trust_remote_code: bool) -> str:
    """Converting needs transformers, which takes seconds to import, so the result is kept."""
    note = Note("tokenizers", identity)
    if kept := note.read():
        return kept
    checkpoint.fetch(OLDER_TOKENIZER_FILES)
    if not any(map(checkpoint.has, OLDER_TOKENIZER_FILES)):
        raise JobError(f"{checkpoint.name} has no tokenizer.json. Save the model's tokenizer beside it.")
    from transformers import AutoTokenizer

    try:
        with checkpoint.stamps.unchanged():
            tokenizer = AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=trust_remote_code, mistral_format=False
            )
        definition: str = tokenizer.backend_tokenizer.to_str()
    except ModelChanged:
        raise
    except Exception as error:  # each format's reader has errors of its own
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise JobError(
            f"{checkpoint.name} has no tokenizer.json, and converting its tokenizer failed: {cause}. "
            "For a tokenizer.model, try `pip install sentencepiece protobuf`."
        ) from error
    note.write(definition)
    return definition
