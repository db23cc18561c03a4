"""A job as a worker needs it: plain values, with no schema file, Python type or table left to look up."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from batchgen.answering.engines import EngineStarter
from batchgen.cluster.folders import Folder
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.errors import JobError
from batchgen.grammar import load_format
from batchgen.job.sections import ModelSpec, QuestionSpec
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel, find_model
from batchgen.model.stamps import ModelChanged
from batchgen.prompts.chat import Preamble
from batchgen.prompts.shelves import MemoryShelf, Shelf
from batchgen.questions.priors import Priors
from batchgen.questions.question import Question
from batchgen.version import __version__

_WORDING = {"prompt", "schema_", "choices", "regex", "grammar", "check"}


@dataclass(frozen=True)
class PortableQuestion:
    form: Mapping[str, Any]
    options: Mapping[str, Any]
    preamble: Preamble
    priors: Priors | None
    fingerprint: bytes

    @classmethod
    def of(cls, question: Question) -> "PortableQuestion":
        options = {name: getattr(question.spec, name) for name in QuestionSpec.model_fields.keys() - _WORDING}
        return cls(question.format.form, options, question.preamble, question.priors, question.fingerprint)

    def build(self, model: LanguageModel, precision: Precision, shelf: Shelf | None = None) -> Question:
        answer_format, spec = load_format(**self.form, base=Path()), QuestionSpec(**self.options)
        question = Question(
            model, precision, answer_format, spec, self.preamble, self.priors, shelf=shelf or MemoryShelf()
        )
        if question.fingerprint != self.fingerprint:
            raise JobError(
                "a worker would ask another question than the driver planned. "
                "Install the same versions of batchgen and its dependencies on every node."
            )
        return question


@dataclass(frozen=True)
class WorkerSetup:
    version: str
    model: ModelSpec
    today: date
    folders: Mapping[str, Folder]  # by the name that the job gives each
    settings: EngineSettings
    demand: Demand
    start_engine: EngineStarter
    moves_pages: bool

    @classmethod
    def of(cls, job: Job, model: LanguageModel, demand: Demand, start_engine: EngineStarter) -> "WorkerSetup":
        pins = {"revision": model.checkpoint.commit}
        if model.adapter and model.adapter.commit:
            pins["adapter"] = f"{model.adapter.name}@{model.adapter.commit}"
        names = filter(None, (job.model.name, job.model.adapter, job.engine.draft_model))
        paths = {name: job.base / Path(name).expanduser() for name in names}
        if job.model.file and not model.checkpoint.commit:
            paths[job.model.name] /= job.model.file
            pins["file"] = None
        with model.unchanged():
            folders = {name: Folder.of(path) for name, path in paths.items() if path.exists()}
        return cls(
            __version__,
            job.model.model_copy(update=pins),
            model.today,
            folders,
            job.engine,
            demand,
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
        if name not in self.folders:
            return name
        if (path := self.folders[name].find()) is None:
            raise ModelChanged(self.folders[name].path)
        return str(path / self.folders[name].entry)
