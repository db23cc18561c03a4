"""The parts of a job, each validated by itself: its model, its labels, a question and so on."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WrapSerializer,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from batchgen.engine.settings import DType, Precision
from batchgen.io.specs import InputSpec
from batchgen.job.servers import checked_address, checked_name, checked_variable

ANSWER_FORMS = ("schema", "choices", "regex", "grammar")
MOST_NEAREST = 100
MOST_CONCURRENCY = 1024


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _list_or_column(value: object) -> object:
    if isinstance(value, Mapping):
        fits = list(value) == ["column"] and isinstance(value["column"], str)
    else:
        fits = value is None or (isinstance(value, Iterable) and not isinstance(value, str | bytes))
    if not fits:
        raise ValueError("should be a list, such as [good, bad], or {column: NAME} for each row's own")
    return value


# Behind a validator, a bound would be missing from the JSON Schema.
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
ChoicesColumn = dict[Literal["column"], str]
PathText = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


def _gguf_file(file: str) -> str:
    if not file.lower().endswith(".gguf") or Path(file).is_absolute() or ".." in Path(file).parts:
        raise ValueError("must be a .gguf file within the repository or folder that `name` gives")
    return file


class Price(Section):
    """For a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)

    def of(self, prompt_tokens: float, output_tokens: float) -> float:
        return (prompt_tokens * self.input + output_tokens * self.output) / 1e6


class ModelSpec(Section):
    name: Annotated[PathText, AfterValidator(checked_name)]
    revision: str | None = None
    dtype: DType = "auto"
    quantize: Literal["int8"] | None = None
    adapter: PathText | None = None
    trust_remote_code: bool = False
    long_context: bool = False
    file: Annotated[str, AfterValidator(_gguf_file)] | None = None
    server: Annotated[str, AfterValidator(checked_address)] | None = None
    api_key_env: Annotated[str, AfterValidator(checked_variable)] | None = None
    concurrency: Annotated[int, BeforeValidator(_not_boolean)] = Field(default=32, gt=0, le=MOST_CONCURRENCY)
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    timeout: float = Field(default=300, gt=0, le=86_400)
    context_length: Count | None = None
    price: Price | None = None
    max_cost: float | None = Field(default=None, ge=0)
    extra_body: dict[str, Any] = {}

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @property
    def precision(self) -> Precision:
        return Precision(self.dtype, self.quantize)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str | Path) else value

    @field_validator("extra_body")
    @classmethod
    def _as_json(cls, value: dict[str, Any]) -> object:
        if own := sorted(value.keys() & {"model", "messages", "stream", "n"}):
            raise ValueError(f"`{own[0]}` is batchgen's to set. Remove it")
        return to_jsonable_python(value)

    @field_validator("dtype", mode="before")
    @classmethod
    def _short_names(cls, value: object) -> object:
        return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(str(value), value)


NO_MODEL = ModelSpec(name="none")  # of a job that the labels teach, and that names no model


class ClusterSpec(Section):
    address: str | None = None
    workers: Count | None = None
    prefill_workers: Whole = 0


def _is_frame(value: object) -> bool:
    """A table in memory, as `generate` takes one."""
    is_columns = (
        isinstance(value, Mapping) and bool(value) and all(isinstance(v, list) for v in value.values())
    )
    return is_columns or isinstance(value, list) or hasattr(value, "__arrow_c_stream__")


class LabelsSpec(Section):
    input: Annotated[
        InputSpec,
        WrapValidator(lambda value, usual: value if _is_frame(value) else usual(path_as_text(value))),
        WrapSerializer(lambda value, usual: usual(value) if isinstance(value, InputSpec) else value),
    ]
    nearest: Annotated[int, BeforeValidator(_not_boolean)] = Field(default=0, ge=0, le=MOST_NEAREST)
    prefix: str = "gold_"
    skip_null: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_input(cls, value: object) -> object:
        """The input's own keys may stand in place of `input`."""
        if _is_frame(value) or not isinstance(value, Mapping):
            return value if isinstance(value, cls) else {"input": value}
        theirs = {} if "input" in value else {k: v for k, v in value.items() if k in InputSpec.model_fields}
        return {k: v for k, v in value.items() if k not in theirs} | ({"input": theirs} if theirs else {})


class SplitSpec(Section):
    column: str
    tokens: Count | None = None
    overlap: Whole = 0
    merge: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_column(cls, value: object) -> object:
        return {"column": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _room_for_more(self) -> Self:
        if self.tokens is not None and self.overlap >= self.tokens:
            raise ValueError("`overlap` must be less than `tokens`. Lower it")
        return self


class CascadeSpec(Section):
    teacher: Literal["model", "labels"] = "model"
    agreement: Annotated[float, Field(gt=0, le=1), BeforeValidator(_not_boolean)] | None = None
    risk: float = Field(default=0.05, gt=0, lt=1)

    @property
    def terms(self) -> list[float]:
        return [self.agreement or 1.0, self.risk]

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.teacher == "model" and self.agreement is None:
            raise ValueError("needs `agreement`, as in {agreement: 0.95}, or else {teacher: labels}")
        if self.teacher == "labels" and (given := sorted(self.model_fields_set - {"teacher"})):
            raise ValueError(f"`{given[0]}` is about the model, which `teacher: labels` never asks. Keep one")
        return self


class Example(Section):
    input: dict[str, Any]
    output: Any


class QuestionSpec(Section):
    """What to ask and how to answer: a whole job's one question, or one of its `questions`."""

    prompt: str | None = None
    schema_: Any = Field(default=None, alias="schema")
    choices: Annotated[tuple[Any, ...] | ChoicesColumn | None, BeforeValidator(_list_or_column)] = None
    regex: str | None = None
    grammar: str | None = None
    max_tokens: Count | None = None
    thinking: Whole = 0
    temperature: float = Field(default=0.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: Count | None = None
    seed: int = 0
    confidence: bool = False
    calibrate: bool = False
    check: Any = None

    @property
    def forms(self) -> dict[str, Any]:
        given = zip(ANSWER_FORMS, (self.schema_, self.choices, self.regex, self.grammar), strict=True)
        return {name: value for name, value in given if value is not None}

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if len(self.forms) > 1:
            raise ValueError(
                f"{' and '.join(f'`{name}`' for name in self.forms)} exclude each other. Keep one"
            )
        return self
