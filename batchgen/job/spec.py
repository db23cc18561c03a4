"""A job as one validated, frozen value. docs/jobs.md describes each key."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    WrapSerializer,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from batchgen.engine.settings import DType, EngineSettings, Precision
from batchgen.errors import JobError
from batchgen.io.specs import InputSpec, OutputSpec
from batchgen.job.problems import explain
from batchgen.job.servers import checked_address, checked_name, checked_variable, server_conflict
from batchgen.text.yamlfile import Location, YamlFile

ANSWER_FORMS = ("schema", "choices", "regex", "grammar")
INHERITED = ("max_tokens", "thinking", "temperature", "top_p", "top_k", "seed", "confidence", "calibrate")
MOST_NEAREST = 100
MOST_CONCURRENCY = 1024


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _list_or_column(value: object) -> object:
    if isinstance(value, Mapping):
        fits = list(value) == ["column"] and isinstance(value["column"], str)
    else:
        fits = value is None or (isinstance(value, Iterable) and not isinstance(value, str | bytes))
    if not fits:
        raise ValueError("should be a list, such as [good, bad], or {column: NAME} for each row's own")
    return value


def _name_of(value: object) -> str:
    return (
        f"{value.__module__}:{value.__qualname__}" if isinstance(value, type | FunctionType) else str(value)
    )


# Behind a validator, a bound would be missing from the JSON Schema.
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
ChoicesColumn = dict[Literal["column"], str]
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


@dataclass(frozen=True)
class Origin:
    """Where a job came from: the base of its relative paths, and the place that messages point to."""

    base: Path = field(default_factory=Path.cwd)
    file: Path | None = None
    document: YamlFile | None = None
    overridden: frozenset[Location] = frozenset()

    def where(self, location: Location) -> str:
        if any(location[: len(keys)] == keys for keys in self.overridden):
            return "command line"
        line = self.document.line(location) if self.document else None
        return f"{self.file or 'job'}, line {line}" if line else str(self.file or "job")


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
        WrapValidator(lambda value, usual: value if _is_frame(value) else usual(_path_as_text(value))),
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


class Job(QuestionSpec):
    model: ModelSpec
    input: InputSpec | None = None
    output: OutputSpec | None = None
    key: str | None = None
    system: str | None = None
    examples: tuple[Example, ...] = ()
    messages: str | None = None
    chat: bool = True
    questions: dict[str, QuestionSpec] | None = Field(default=None, min_length=1)
    samples: Count | None = None
    on_overflow: Literal["error", "truncate"] = "error"
    skip_empty: bool = False
    split: SplitSpec | None = None
    max_error_rate: float = Field(default=0.05, ge=0, le=1)
    keep: dict[str, str] | None = None
    prefix: str = ""
    params: dict[str, Any] = {}
    state: PathText | None = None
    engine: EngineSettings = EngineSettings()
    cluster: ClusterSpec | None = None
    labels: LabelsSpec | None = None
    embedder: PathText = "sentence-transformers/all-MiniLM-L6-v2"
    cascade: CascadeSpec | None = None

    _origin: Origin = PrivateAttr(default_factory=Origin)

    if not TYPE_CHECKING:  # so that type checkers keep the signature that the fields give

        def __init__(self, /, **values: Any) -> None:
            self._validate(values, Origin())

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: Origin | None = None) -> "Job":
        job = cls.__new__(cls)
        job._validate(values, origin or Origin())
        return job

    def _validate(self, values: Mapping[str, Any], origin: Origin) -> None:
        cascade = values.get("cascade")
        teacher = (
            cascade.get("teacher") if isinstance(cascade, Mapping) else getattr(cascade, "teacher", None)
        )
        if teacher == "labels" and values.get("model") is None:
            values = {**values, "model": NO_MODEL}
        try:
            self.__pydantic_validator__.validate_python(dict(values), self_instance=self)
        except ValidationError as error:
            raise JobError(explain(error, type(self), origin.where)) from None
        self._origin = origin
        if self.model is NO_MODEL:
            self.model_fields_set.discard("model")
        self._check_combinations()
        if (draft := self.engine.draft_model) and (folder := self.base / Path(draft).expanduser()).is_dir():
            vars(self)["engine"] = self.engine.model_copy(update={"speculate": str(folder)})

    @property
    def base(self) -> Path:
        return self._origin.base

    @property
    def name(self) -> str:
        return self._origin.file.stem if self._origin.file else "job"

    @property
    def taught_by_labels(self) -> bool:
        """Whether a student answers every row, with no language model."""
        return self.cascade is not None and self.cascade.teacher == "labels"

    @property
    def asked(self) -> Mapping[str | None, QuestionSpec]:
        """Each question by name, with the job's budgets and sampling where it sets none of its own."""
        if not self.questions:
            return {None: self}
        inherited = {name: getattr(self, name) for name in INHERITED}
        return {
            name: spec.model_copy(
                update={k: v for k, v in inherited.items() if k not in spec.model_fields_set}
            )
            for name, spec in self.questions.items()
        }

    def as_json(self) -> dict[str, Any]:
        """The keys that were given. A Python type stands as its name."""
        values = self.model_dump(by_alias=True, exclude_unset=True)
        if self.labels and not isinstance(self.labels.input, InputSpec):
            values["labels"]["input"] = "a table in memory"
        return dict(json.loads(json.dumps(values, default=_name_of, skipkeys=True)))

    def error(self, location: Location, problem: str) -> JobError:
        return JobError(f"{self._origin.where(location)}: {'.'.join(map(str, location))}: {problem}")

    @contextmanager
    def blame(self, *location: str | int) -> Iterator[None]:
        """Point errors from the layers below at a key of this job."""
        try:
            yield
        except JobError as error:
            raise self.error(location, str(error).removeprefix(f"{location[-1]}: ")) from error

    @field_validator("input", "output", mode="before")
    @classmethod
    def _paths(cls, value: object) -> object:
        return _path_as_text(value)

    @field_validator("keep", mode="before")
    @classmethod
    def _keep_as_map(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        return {str(name): name for name in names} if isinstance(names, list | tuple) else value

    def _check_split(self, split: SplitSpec) -> None:
        others: dict[str, object] = {
            "labels": self.labels,
            "cascade": self.cascade,
            "messages": self.messages,
        }
        others["calibrate"] = any(each.calibrate for each in self.asked.values())
        if other := next((name for name, value in others.items() if value), None):
            raise self.error(("split",), f"asks pieces, and `{other}` needs whole rows. Keep one of them.")
        if not split.merge and self.output and self.output.mode == "merge":
            problem = "`merge` needs one row for each key, so it excludes `split.merge: false`."
            raise self.error(("output", "mode"), problem)

    def _check_combinations(self) -> None:
        if conflict := server_conflict(self):
            raise self.error(*conflict)
        if self.split:
            self._check_split(self.split)
        if self.prompt is None and self.messages is None and not self.questions:
            raise self.error(("prompt",), 'is missing. Add one, such as prompt: "{{ text }}".')
        if self.prompt is not None and self.messages is not None:
            raise self.error(("messages",), "takes the place of `prompt`. Keep one of them.")
        if self.messages is not None and not self.chat:
            raise self.error(("chat",), "`messages` need the chat template. Remove `chat: false`.")
        if self.examples and self.messages is not None:
            raise self.error(("examples",), "need a `prompt`. With `messages`, put the turns in that column.")
        if self.taught_by_labels and self.labels is None:
            raise self.error(("cascade", "teacher"), "needs `labels` to learn from. Name a table of them.")
        if self.labels and self.labels.nearest and self.messages is not None:
            raise self.error(("labels", "nearest"), "needs a `prompt`, to show the labelled rows with.")
        if self.examples and self.questions:
            problem = "would differ by question and stop the sharing. Put them in each question's prompt."
            raise self.error(("examples",), problem)
        if self.questions and (self.forms or self.check):
            raise self.error((next(iter(self.forms), "check"),), "belongs inside each of the `questions`.")
        for name, question in (self.questions or {}).items():
            if question.prompt is None:
                raise self.error(("questions", name), "needs a `prompt`.")
        if any(each.calibrate and isinstance(each.choices, dict) for each in self.asked.values()):
            raise self.error(("calibrate",), "needs the same `choices` for every row. Remove it.")
        if self.output and self.output.mode == "merge" and self.key is None:
            raise self.error(("output", "mode"), "`merge` matches rows on `key`. Name a unique column there.")
        if self.output and self.output.mode == "merge" and (self.samples or 1) > 1:
            raise self.error(
                ("output", "mode"), "`merge` needs one row for each key, so it excludes `samples`."
            )
