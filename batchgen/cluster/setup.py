"""A job as a worker needs it: plain values, with no schema file, Python type or table left to look up."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from batchgen.answering.engines import EngineStarter
from batchgen.cluster.folders import Folder
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.errors import JobError
from batchgen.grammar import AnswerFormat, load_format
from batchgen.grammar.json_answers.json_format import JsonFormat
from batchgen.grammar.text_formats import Choices, LarkText, RegexText
from batchgen.job.spec import Job, ModelSpec, QuestionSpec
from batchgen.model.language_model import LanguageModel, find_model
from batchgen.pipeline.planner import Schedule
from batchgen.questions.priors import Priors
from batchgen.questions.question import Preamble, Question
from batchgen.version import __version__

_WORDING = {"prompt", "schema_", "choices", "regex", "grammar"}


@dataclass(frozen=True)
class QuestionBrief:
    form: Mapping[str, Any]
    options: Mapping[str, Any]
    preamble: Preamble
    priors: Priors | None
    fingerprint: bytes

    @classmethod
    def of(cls, question: Question) -> "QuestionBrief":
        options = {name: getattr(question.spec, name) for name in QuestionSpec.model_fields.keys() - _WORDING}
        return cls(
            _plain_form(question.format), options, question.preamble, question.priors, question.fingerprint
        )

    def build(self, model: LanguageModel, precision: Precision) -> Question:
        answer_format = load_format(**self.form, base=Path())
        question = Question(model, precision, answer_format, QuestionSpec(**self.options), self.preamble)
        if self.priors is not None:
            question = question.with_priors(self.priors)
        if question.fingerprint != self.fingerprint:
            raise JobError(
                "a worker would ask another question than the driver planned. "
                "Install the same versions of batchgen and its dependencies on every node."
            )
        return question


@dataclass(frozen=True)
class Brief:
    version: str
    model: ModelSpec
    today: date
    folders: Mapping[str, Folder]  # by the name that the job gives each
    questions: tuple[QuestionBrief, ...]
    settings: EngineSettings
    demand: Demand
    start_engine: EngineStarter
    moves_pages: bool

    @classmethod
    def of(cls, job: Job, schedule: Schedule, start_engine: EngineStarter) -> "Brief":
        questions = [ask.question for ask in schedule.asks]
        model = questions[0].model
        pins = {"revision": model.checkpoint.commit}
        if model.adapter and model.adapter.commit:
            pins["adapter"] = f"{model.adapter.name}@{model.adapter.commit}"
        names = filter(None, (job.model.name, job.model.adapter, job.engine.draft_model))
        paths = {name: job.base / Path(name).expanduser() for name in names}
        return cls(
            __version__,
            job.model.model_copy(update=pins),
            model.today,
            {name: Folder.of(path) for name, path in paths.items() if path.is_dir()},
            tuple(map(QuestionBrief.of, questions)),
            job.engine,
            schedule.demand,
            start_engine,
            bool(job.cluster and job.cluster.prefill_workers),
        )

    def find_model(self) -> LanguageModel:
        if self.version != __version__:
            raise JobError(
                f"the driver has batchgen {self.version} and a worker has {__version__}. "
                "Install the same version on every node."
            )
        spec = self.model
        places = {"name": self.here(spec.name), "adapter": spec.adapter and self.here(spec.adapter)}
        return find_model(spec.model_copy(update=places), Path.cwd(), today=self.today)

    def here(self, name: str) -> str:
        """What this machine calls a model of the job's."""
        return str(self.folders[name].find()) if name in self.folders else name


def _plain_form(answer_format: AnswerFormat) -> dict[str, Any]:
    """The job key that gives this format with no file to read and no module to import."""
    match answer_format:
        case JsonFormat():
            return {"schema": answer_format.json_schema}
        case Choices():  # a whole number among fractions is written as it was given
            pairs = answer_format._values.items()
            return {"choices": [json.loads(str(t)) if isinstance(v, float) else v for t, v in pairs]}
        case RegexText():
            return {"regex": answer_format._source}
        case LarkText():
            return {"grammar": answer_format.lark}
    return {}
