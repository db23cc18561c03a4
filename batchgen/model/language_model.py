"""All that is known about a model without its weights: its shape, tokenizer and chat template."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from batchgen.engine.models.architecture import read_config
from batchgen.engine.models.config import AdapterSource, ModelConfig, ModelSource
from batchgen.engine.models.refusals import refuse_unmergeable
from batchgen.engine.pictures import FIRST_PICTURE_TOKEN
from batchgen.errors import JobError
from batchgen.grammar import AnswerFormat, Constraint, Thinking, Vocabulary
from batchgen.grammar.decoding.constraint import usual_budget
from batchgen.job.sections import ModelSpec
from batchgen.model.checkpoint import (
    ADAPTER_CONFIG,
    CODE_FILES,
    QUANTIZATION_CONFIG,
    Checkpoint,
    find_adapter,
    find_checkpoint,
)
from batchgen.model.interface import Model
from batchgen.model.stamps import Stamps
from batchgen.model.tekken import tekken_settings
from batchgen.model.tokenizer_files import tokenizer_definition
from batchgen.model.vision import Tiling
from batchgen.prompts.chat import after_answer
from batchgen.prompts.framing import Framing, chat_framing, plain_framing
from batchgen.prompts.picture_encoder import PictureTokenizer, with_picture_parts
from batchgen.prompts.tokenizer import PromptTokenizer


@dataclass(frozen=True)
class LanguageModel:
    """Equal for as long as its files and options are."""

    checkpoint: Checkpoint
    adapter: Checkpoint | None
    identity: str
    trust_remote_code: bool
    today: date  # for a chat template that prints it
    config: ModelConfig = field(compare=False)

    @cached_property
    def _texts(self) -> Checkpoint:
        """An adapter that was saved with a tokenizer was trained with it, and with its chat template."""
        return self.adapter if self.adapter and self.adapter.text("tokenizer.json") else self.checkpoint

    @cached_property
    def _settings(self) -> dict[str, Any]:
        given = self._texts.json("special_tokens_map.json") | self._texts.json("tokenizer_config.json")
        return given if given.get("chat_template") else tekken_settings(self._texts) | given

    @property
    def stamps(self) -> tuple[Stamps, Stamps]:
        return self.checkpoint.stamps, self.adapter.stamps if self.adapter else Stamps()

    @property
    def source(self) -> ModelSource:
        own = self.adapter
        adapter = AdapterSource(own.json(ADAPTER_CONFIG), own.weight_files) if own else None
        return ModelSource(self.config, self.checkpoint.folder, self.checkpoint.weight_files, adapter)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises ModelChanged unless the files that the block reads are those of `identity`."""
        with self.stamps[0].unchanged(), self.stamps[1].unchanged():
            yield

    def check_not_overwritten(self) -> None:
        for stamps in self.stamps:
            stamps.check_not_overwritten()

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def revision(self) -> str | None:
        return self.checkpoint.commit

    @property
    def context_length(self) -> int:
        return self.config.context_length

    def load_tokenizer(self) -> Vocabulary:
        return self.vocabulary

    def decode(self, tokens: Sequence[int]) -> str:
        text = b""
        for is_picture, run in groupby(tokens, lambda token: token >= FIRST_PICTURE_TOKEN):
            own = list(run)
            text += b"[%d picture tokens]" % len(own) if is_picture else self.vocabulary.decode(own)
        # The vocabulary marks a control token with a byte that UTF-8 never has.
        return text.replace(b"\xff", b"").decode(errors="replace")

    def framing(self, chat: bool, thinking: int) -> Framing:
        if not (chat and self.chat_template):
            return plain_framing(self.tokenizer, verbatim=not chat)
        framing = chat_framing(self.tokenizer, self.chat_template, self.special_tokens, thinking, self.today)
        return replace(framing, layout=with_picture_parts(framing.layout)) if self.config.vision else framing

    def picture_identity(self) -> str:
        return self.tiling.identity

    @cached_property
    def tiling(self) -> Tiling:
        if self.config.vision is None:
            raise JobError(
                f"the prompt has `image()`, and {self.name} (`{self.config.model_type}`) reads only text on "
                "batchgen's engine. Use a SmolVLM, such as HuggingFaceTB/SmolVLM-256M-Instruct, or any model "
                "that sees pictures through `model.server`."
            )
        return Tiling(self.checkpoint, self.config.vision)

    def usual_budget(self, form: AnswerFormat) -> int:
        return usual_budget(form, self.vocabulary)

    def constrain(self, form: AnswerFormat, max_tokens: int, thinking: Thinking | None) -> Constraint:
        return form.compile(self.vocabulary, max_tokens=max_tokens, thinking=thinking)

    @cached_property
    def chat_template(self) -> str | None:
        template = (
            self._texts.text("chat_template.jinja")
            or self._settings.get("chat_template")
            or self._texts.json("chat_template.json").get("chat_template")
        )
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
        definition = tokenizer_definition(
            self._texts, self.identity, trust_remote_code=self.trust_remote_code
        )
        template = self.chat_template or ""
        if vision := self.config.vision:
            return PictureTokenizer(definition, template, self.tiling.around_tiles, vision.tile_tokens)
        return PromptTokenizer(definition, template)

    @cached_property
    def end_tokens(self) -> list[int]:
        """The places that name end tokens often disagree, and each one's tokens do end a turn."""
        tokens = [self.tokenizer.token_id(self.special_tokens.get("eos_token", ""))]
        config = self.checkpoint.json("config.json")
        for section in (
            self.checkpoint.json("generation_config.json"),
            config,
            config.get("text_config") or {},
        ):
            named = section.get("eos_token_id")
            tokens += named if isinstance(named, list) else [named]
        if self.chat_template:
            tokens.append(
                self.tokenizer.leading_control(after_answer(self.chat_template, self.special_tokens))
            )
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


def local(model: Model) -> LanguageModel:
    """For what needs the model's own files."""
    if not isinstance(model, LanguageModel):
        raise JobError(f"This needs the files of {model.name}, so it cannot use `model.server`.")
    return model


def find_model(
    spec: ModelSpec,
    base: Path,
    pinned: str | None = None,
    pinned_adapter: str | None = None,
    today: date | None = None,
) -> LanguageModel:
    """Whatever cannot run is refused before a folder's weights are read for its identity."""
    checkpoint = _find_checkpoint(spec, base, pinned)
    if spec.trust_remote_code:
        checkpoint.fetch(CODE_FILES)
    raw = json.dumps(_whole_config(checkpoint))
    config = _config(raw, checkpoint.folder, spec.trust_remote_code, spec.long_context)
    adapter = find_adapter(spec.adapter, base, pinned_adapter) if spec.adapter else None
    if adapter:
        refuse_unmergeable(adapter.json(ADAPTER_CONFIG))
    identity = checkpoint.identity()
    if adapter or spec.long_context:
        parts = [identity, adapter and adapter.identity(), config.context_length]
        identity = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return _remembered(
        LanguageModel(checkpoint, adapter, identity, spec.trust_remote_code, today or date.today(), config)
    )


def _find_checkpoint(spec: ModelSpec, base: Path, pinned: str | None) -> Checkpoint:
    is_file = spec.name.lower().endswith(".gguf") and not (base / Path(spec.name).expanduser()).is_dir()
    if not spec.file and not is_file:
        return find_checkpoint(spec, base, pinned)
    from batchgen.model.gguf_file import find_gguf

    return find_gguf(spec, base, pinned)


def _whole_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.json("config.json")
    if not config.get("quantization_config") and (apart := checkpoint.json(QUANTIZATION_CONFIG)):
        config["quantization_config"] = {"quant_method": "modelopt", **apart}
    return config


@lru_cache(maxsize=4)
def _config(raw: str, folder: Path, trust_remote_code: bool, long_context: bool) -> ModelConfig:
    return read_config(
        json.loads(raw), folder, trust_remote_code=trust_remote_code, long_context=long_context
    )


@lru_cache(maxsize=4)
def _remembered(model: LanguageModel) -> LanguageModel:
    """The first of its equals, whose tokenizer may be loaded."""
    return model


def _spelling(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None
