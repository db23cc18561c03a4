"""A job as one validated, frozen value. docs/jobs.md describes each key."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal

from pydantic import (
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
)

from batchgen.engine.settings import EngineSettings
from batchgen.errors import JobError
from batchgen.io.specs import InputSpec, OutputSpec
from batchgen.job.pictures import picture_conflict
from batchgen.job.problems import explain
from batchgen.job.sections import (
    NO_MODEL,
    CascadeSpec,
    ClusterSpec,
    Count,
    Example,
    LabelsSpec,
    ModelSpec,
    PathText,
    QuestionSpec,
    SplitSpec,
    path_as_text,
)
from batchgen.job.servers import server_conflict
from batchgen.prompts.template import calls_image
from batchgen.text.yamlfile import Location, YamlFile

INHERITED = ("max_tokens", "thinking", "temperature", "top_p", "top_k", "seed", "confidence", "calibrate")


def _name_of(value: object) -> str:
    return (
        f"{value.__module__}:{value.__qualname__}" if isinstance(value, type | FunctionType) else str(value)
    )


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
    params: dict[str, Any] = Field(default={})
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
    def shows_pictures(self) -> bool:
        return any(calls_image(spec.prompt) for spec in (self, *(self.questions or {}).values()))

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
        return path_as_text(value)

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
        if conflict := server_conflict(self) or picture_conflict(self):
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
