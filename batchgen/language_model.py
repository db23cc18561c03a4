"""All that is known about a model without its weights: its shape, tokenizer and chat template."""

from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from batchgen.checkpoint import Checkpoint, find_checkpoint
from batchgen.engine.models.architecture import read_config
from batchgen.engine.models.config import ModelConfig, ModelSource
from batchgen.errors import JobError
from batchgen.grammar import Vocabulary
from batchgen.job import ModelSpec
from batchgen.prompts.tokenizer import PromptTokenizer


class LanguageModel:
    def __init__(self, checkpoint: Checkpoint, identity: str) -> None:
        self.checkpoint = checkpoint
        self.identity = identity
        self._settings = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")

    @cached_property
    def config(self) -> ModelConfig:
        return read_config(self.checkpoint.json("config.json"), self.checkpoint.folder)

    @property
    def source(self) -> ModelSource:
        return ModelSource(self.config, self.checkpoint.folder, self.checkpoint.weight_files)

    @cached_property
    def chat_template(self) -> str | None:
        template = self.checkpoint.text("chat_template.jinja") or self._settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        return template or None

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """Such as `bos_token`, which chat templates refer to."""
        spellings = {name: _spelling(value) for name, value in self._settings.items()}
        return {name: text for name, text in spellings.items() if text and name.endswith("_token")}

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.checkpoint.text("tokenizer.json") or "", self.chat_template or "")

    @cached_property
    def end_tokens(self) -> list[int]:
        """The three files that name end tokens often disagree, and each one's tokens do end a turn."""
        tokens = [self.tokenizer.token_id(self.special_tokens.get("eos_token", ""))]
        for file in ("generation_config.json", "config.json"):
            named = self.checkpoint.json(file).get("eos_token_id")
            tokens += named if isinstance(named, list) else [named]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    @cached_property
    def start_token(self) -> int:
        """Stands for an empty prompt, since a model needs at least one token to go on from."""
        start = self.tokenizer.token_id(self.special_tokens.get("bos_token", ""))
        return self.end_tokens[0] if start is None else start

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(
            self.tokenizer.definition,
            end_tokens=self.end_tokens,
            width=self.config.vocab_size,
            control_tokens=list(self.tokenizer.controls),
        )


def find_model(spec: ModelSpec, base: Path, pinned: str | None = None) -> LanguageModel:
    checkpoint = find_checkpoint(spec, base, pinned)
    read_config(checkpoint.json("config.json"), checkpoint.folder)  # refuse before reading the weights
    if spec.adapter:
        raise JobError("`adapter` is not supported in this version of batchgen. Remove it.")
    return _remembered(checkpoint, checkpoint.identity())


@lru_cache(maxsize=4)
def _remembered(checkpoint: Checkpoint, identity: str) -> LanguageModel:
    return LanguageModel(checkpoint, identity)


def _spelling(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None
