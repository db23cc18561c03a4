"""The body of a chat completion request. An option is honoured, or changes nothing, or is refused."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from batchgen.integrations.openai_batch.lines import Refusal
from batchgen.job.sections import Count
from batchgen.prompts.messages import read_turns
from batchgen.text.suggestions import suggest

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
ANY_OBJECT = {"type": "object"}

# Billing, routing and bookkeeping, and what matters only beside an option that is refused.
IGNORED = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("parallel_tool_calls", "stream_options"),
        *("priority", "request_id", "session_id", "cache_salt", "stream_interval", "include_reasoning"),
        *("guided_decoding_backend", "guided_whitespace_pattern", "spaces_between_special_tokens"),
        *("truncation_side", "return_tokens_as_token_ids", "routed_experts_prompt_start"),
        *("media_io_kwargs", "mm_processor_kwargs", "return_mm_kwargs", "return_token_offsets"),
    }
)
# Keys of `structured_outputs` that choose vLLM's grammar engine, or the spaces between JSON's values.
_IGNORED_OUTPUT_KEYS = (
    "_backend",
    "_backend_was_auto",
    "disable_fallback",
    "disable_any_whitespace",
    "whitespace_pattern",
)
# Clients often spell these out, with the values that switch them off.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "stream": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    # vLLM's additions
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "echo": (False,),
    "ignore_eos": (False,),
    "stop_token_ids": ([],),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({}, {"enable_thinking": False}),
    "thinking_token_budget": (0,),
    "add_special_tokens": (False,),
    "return_token_ids": (False,),
    "return_prompt_text": (False,),
    "watermarking": (False,),
    "bad_words": ([],),
    "documents": ([],),
    "logits_processors": ([],),
    "vllm_xargs": ({},),
    **dict.fromkeys(
        ("truncate_prompt_tokens", "prompt_logprobs", "logprob_token_ids", "allowed_token_ids"), ()
    ),
    **dict.fromkeys(("chat_template", "structural_tag", "repetition_detection", "kv_transfer_params"), ()),
}


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str | None = None
    messages: list[Any]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    seed: int | None = None
    n: Count = Field(default=1, le=128)
    stop: list[str] = Field(default=[], max_length=64)
    include_stop_str_in_output: bool = False
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] = {}
    guided_json: Any = None
    guided_choice: Any = None
    guided_regex: Any = None
    guided_grammar: Any = None
    continue_final_message: bool = False

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Body":
        given = {name: value for name, value in values.items() if value is not None and name not in IGNORED}
        if given.get("continue_final_message") is True and given.pop("add_generation_prompt", False):
            raise _invalid("add_generation_prompt", "it excludes `continue_final_message`. Set it to false")
        for name in [name for name in given if name in NEUTRAL]:
            if given.pop(name) not in NEUTRAL[name]:
                other = f", or set it to {json.dumps(NEUTRAL[name][0])}" if NEUTRAL[name] else ""
                raise Refusal("unsupported_parameter", f"`{name}` is not supported. Remove it{other}.", name)
        if unknown := [name[:80] for name in given if name not in _FIELDS]:
            advice = suggest(unknown[0], _FIELDS, "options")
            raise Refusal("unknown_parameter", f"Unknown option `{unknown[0]}`. {advice}", unknown[0])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "missing":
                raise Refusal("missing_required_parameter", f"`{name}` is missing. Add it.", name) from None
            words = problem["msg"].removeprefix("Value error, ")
            raise _invalid(name, words[0].lower() + words[1:]) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def turns(self) -> list[list[str]]:
        try:
            turns = read_turns(self.messages)
        except ValueError as error:
            raise _invalid("messages", str(error)) from None
        for number, ((role, _), message) in enumerate(zip(turns, self.messages, strict=True), 1):
            if message.get("role") is None:
                raise _invalid("messages", f"message {number} needs a `role` and a `content`")
            if role not in ROLES:
                problem = f"message {number} has the role `{role[:40]}`. Use one of {', '.join(ROLES)}"
                raise _invalid("messages", problem)
            if message.get("function_call"):
                raise _invalid("messages", f"message {number} has a function call, which is not supported")
        if self.continue_final_message and turns[-1][0] != "assistant":
            raise _invalid("continue_final_message", "the last message should be the assistant's")
        return [[ROLES[role], content] for role, content in turns]

    def form(self) -> dict[str, Any]:
        """The answer's form as a job would give it: `schema`, `choices`, `regex`, `grammar`, or nothing."""
        asked = {
            "response_format": self._response_schema(),
            "guided_json": self.guided_json,
            "guided_choice": self.guided_choice,
            "guided_regex": self.guided_regex,
            "guided_grammar": self.guided_grammar,
        } | {
            f"structured_outputs.{kind}": value
            for kind, value in self.structured_outputs.items()
            if kind not in _IGNORED_OUTPUT_KEYS
        }
        given = [(name, value) for name, value in asked.items() if value is not None and value is not False]
        if len(given) > 1:
            raise _invalid(given[1][0], f"it excludes `{given[0][0]}`. Keep one")
        return _form(*given[0]) if given else {}

    def _response_schema(self) -> object:
        wanted = self.response_format or {"type": "text"}
        if wanted.get("type") == "text":
            return None
        if wanted.get("type") == "json_object":
            return wanted.get("schema", ANY_OBJECT)  # some compatible servers take a schema here
        if wanted.get("type") != "json_schema":
            raise _invalid("response_format", "its `type` should be text, json_object or json_schema")
        inner = wanted.get("json_schema")
        if not isinstance(inner, dict) or not isinstance(inner.get("schema"), dict):
            raise _invalid("response_format", "put the JSON Schema at `json_schema.schema`")
        return inner["schema"]


_FIELDS = tuple(Body.model_fields)


def _form(name: str, value: object) -> dict[str, Any]:
    if name == "structured_outputs.json_object":
        return {"schema": ANY_OBJECT}
    if name in ("response_format", "guided_json", "structured_outputs.json"):
        # Only an object goes on: a job reads text here as a file or a module, which a request must not name.
        with suppress(ValueError, RecursionError):
            value = json.loads(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            raise _invalid(name, "it should hold a JSON Schema")
        return {"schema": value}
    if name in ("guided_choice", "structured_outputs.choice"):
        if not isinstance(value, list):
            raise _invalid(name, "it should be a list of labels")
        return {"choices": value}
    if name in ("guided_regex", "structured_outputs.regex"):
        if not isinstance(value, str):
            raise _invalid(name, "it should be a regular expression")
        return {"regex": value}
    if name in ("guided_grammar", "structured_outputs.grammar"):
        if not isinstance(value, str):
            raise _invalid(name, "it should be the text of a grammar")
        return {"grammar": f"{value}\n"}  # with a line break, it is never taken for a file's name
    raise Refusal("unsupported_parameter", f"`{name[:80]}` is not supported. Remove it.", name[:80])


def _invalid(name: str, problem: str) -> Refusal:
    return Refusal("invalid_value", f"`{name}`: {problem}.", name)
