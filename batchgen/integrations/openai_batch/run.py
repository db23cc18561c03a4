"""The way of a batch file: lines -> requests -> plan -> Answerer -> store -> responses."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.integrations.openai_batch.lines import find_file, read_lines
from batchgen.integrations.openai_batch.planning import RequestPlanner
from batchgen.integrations.openai_batch.questions import Questions
from batchgen.integrations.openai_batch.requests import choose_model
from batchgen.integrations.openai_batch.responses import RESPONSES, ResponseFile, respond
from batchgen.io.batches import Spool
from batchgen.io.files import InputFile
from batchgen.io.formats import compression_of, format_of
from batchgen.io.sinks.sink import BOOKKEEPING
from batchgen.io.specs import OutputSpec
from batchgen.job.file import load_job
from batchgen.job.locations import state_folder
from batchgen.job.spec import Job
from batchgen.pipeline.assembly import Tally
from batchgen.pipeline.planner import Planner, Schedule
from batchgen.pipeline.progress import Options, Progress
from batchgen.pipeline.runner import run_rows
from batchgen.pipeline.state import State
from batchgen.store.answers import AnswerStore
from batchgen.summary import Summary
from batchgen.text.suggestions import suggest
from batchgen.version import __version__

# The keys of a job that mean something here. The budget and sampling are the requests' defaults.
SETTINGS = (
    "model",
    "engine",
    "state",
    "max_error_rate",
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
)


@dataclass(frozen=True)
class BatchFiles:
    input: str
    output: str
    model: str | None = None  # in place of the one that the requests name
    settings: Sequence[str] = ()
    describe_schemas: bool = False


def run_batch(files: BatchFiles, options: Options, summary: Summary) -> Summary:
    _check_settings(files.settings)
    file = find_file(files.input)
    sink = _open_output(files.output, file)
    summary.output = sink.name
    with Progress(options, summary).running() as progress:
        model = choose_model(file, files.model)
        with sink.lock():
            sink.check(RESPONSES)
            if model is None:
                sink.publish(RESPONSES, [], {})
            else:
                job = load_job({"model": model, "messages": "messages"}, settings=files.settings)
                [output] = sink.paths
                store = AnswerStore(state_folder(job) or output.parent / BOOKKEEPING / output.name)
                with store.scratch() as scratch:
                    state = State(job, store, scratch, fresh=options.fresh, destination=sink.name)
                    with summary.loading():
                        requests = _Requests(job, state, files, file)
                    run_rows(requests, sink, progress)
    return summary


class _Requests:
    """The `Rows` of a batch file: requests, each with a question of its own."""

    _entries: Spool

    def __init__(self, job: Job, state: State, files: BatchFiles, file: InputFile) -> None:
        self.job, self.state, self._files, self._file = job, state, files, file
        try:
            self._model = state.model
        except JobError as error:
            problem = str(error.__cause__ or error)
            if files.model:
                raise JobError(f"--model: {problem}") from error
            raise JobError(
                f"The model that {file.name} names: {problem} To use another, pass --model."
            ) from error

    def stamp(self) -> str:
        choices, file = [self.job.as_json(), self._files.model, self._files.describe_schemas], self._file
        parts = [__version__, choices, self._model.identity, str(Path(file.path).resolve()), file.stamp]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def check(self) -> pa.Schema:
        return RESPONSES

    def known(self) -> list[pa.RecordBatch]:
        return []

    def prepare(self, progress: Progress) -> None:
        """No request depends on another."""

    def schedule(self, planner: Planner) -> Schedule:
        questions, only_model = (
            Questions(self.job, self._model),
            None if self._files.model else self.job.model.name,
        )
        requests = RequestPlanner(questions, only_model, describe_schemas=self._files.describe_schemas)
        self._entries = requests.read(read_lines(self._file), planner, self.state.scratch)
        return planner.schedule(requests.lookup)

    def assemble(self, answers: Iterator[pa.RecordBatch], tally: Tally) -> Iterator[pa.RecordBatch]:
        return respond(self._entries.batches(), answers, self.job.model.name, self._file.name, tally)

    def metadata(self) -> dict[str, object]:
        return {}


def _check_settings(settings: Sequence[str]) -> None:
    for setting in settings:
        key = setting.partition("=")[0]
        if key in ("model", "model.name"):
            raise JobError(f"--set {key}: use --model.")
        if key == "model.server":
            raise JobError(
                f"--set {key}: a batch file runs on batchgen's own engine. Use a job with `messages`."
            )
        if key.partition(".")[0] not in SETTINGS:
            raise JobError(f"--set {key} does not apply to a batch file. {suggest(key, SETTINGS, 'keys')}")


def _open_output(name: str, file: InputFile) -> ResponseFile:
    path = Path(name).expanduser().absolute()
    if "://" in name or name == "-" or name.endswith("/") or (path.exists() and not path.is_file()):
        raise JobError(f"The output {name} should be a local file, such as results.jsonl.")
    if compression_of(name) or format_of(name) not in (None, "jsonl", "json"):
        raise JobError(f"The output {name} would hold plain JSON Lines. End its name in .jsonl.")
    if path.exists() and path.samefile(file.path):
        raise JobError(f"The output {name} is the input, whose requests would be lost. Name another file.")
    return ResponseFile(path, OutputSpec(path=str(path), format="jsonl"))
