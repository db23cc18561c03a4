"""The way of a batch file: lines -> requests -> plan -> engine -> state -> responses."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from batchgen.errors import JobError
from batchgen.integrations.openai_batch.lines import find_file, read_lines
from batchgen.integrations.openai_batch.planning import BatchSchedule, Planner
from batchgen.integrations.openai_batch.questions import Questions
from batchgen.integrations.openai_batch.requests import choose_model
from batchgen.integrations.openai_batch.responses import Response, publish, respond
from batchgen.io.files import InputFile
from batchgen.io.formats import compression_of, format_of
from batchgen.io.sinks.file_sink import FileSink
from batchgen.io.sinks.sink import BOOKKEEPING
from batchgen.io.specs import OutputSpec
from batchgen.job.file import load_job
from batchgen.job.locations import state_folder
from batchgen.model.language_model import LanguageModel
from batchgen.model.pinning import pin, pinned_model
from batchgen.pipeline.history import History
from batchgen.pipeline.runner import TOO_MANY_ERRORS, Options, Run
from batchgen.questions.binding import Ask, Wording
from batchgen.store.answers import AnswerStore
from batchgen.store.worksheet import Worksheet
from batchgen.summary import Summary
from batchgen.text.suggestions import suggest
from batchgen.version import __version__

log = logging.getLogger(__name__)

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
_MOST_SHOWN = 5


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
    try:
        model = choose_model(file, files.model)
        with sink.lock():
            sink.check(pa.schema([]))
            if model is None:
                publish(sink.paths[0], [])
            else:
                job = load_job({"model": model, "messages": "messages"}, settings=files.settings)
                _BatchRun(job, options, summary, files=files, file=file, sink=sink).execute()
        summary.phase = "done"
    finally:
        summary.stop_clock()
    return summary


@dataclass(kw_only=True)
class _BatchRun(Run):
    """A run whose rows are requests, each with a question of its own. The caller holds the output's lock."""

    files: BatchFiles
    file: InputFile
    sink: FileSink

    def execute(self) -> Summary:
        options, summary, output = self.options, self.summary, self.sink.paths[0]
        with self.job.blame("engine", "kernels"):
            self.job.engine.native_build()
        store = AnswerStore(state_folder(self.job) or output.parent / BOOKKEEPING / output.name)
        with summary.loading():
            model = self._find_model(store)
        summary.model, summary.revision = model.checkpoint.name, model.checkpoint.commit
        summary.state = str(store.folder)
        history, stamp = History(store, self.sink), self._stamp(model)
        if options.fresh or options.retry_errors or not history.recall(stamp, summary):
            with summary.loading():
                questions = Questions(self.job, model)
            with self._recorded(history, stamp):
                store.verify()
                pin(self.job, store, model)
                self._answer(questions, store)
                store.compact()
        return summary

    def _answer(self, questions: Questions, store: AnswerStore) -> None:
        files, options = self.files, self.options
        only_model = None if files.model else self.job.model.name
        planner = Planner(questions, only_model, describe_schemas=files.describe_schemas)
        with store.scratch() as scratch, Worksheet(scratch) as sheet:
            self._enter("planning")
            entries = planner.read(read_lines(self.file), sheet, scratch, self._count_rows)
            counts = sheet.prepare(store, fresh=options.fresh, retry_errors=options.retry_errors)
            asks = [Ask(None, Wording(), questions.plain)]
            self.generate(
                BatchSchedule(asks, sheet, counts, planner.too_long, planner.longest, questions), store
            )
            self._enter("publishing")
            responses = respond(entries.batches(), sheet.answers(store), self.job.model.name)
            publish(self.sink.paths[0], self._counted(responses))

    def _counted(self, responses: Iterable[Response]) -> Iterator[Response]:
        """After the last response, the summary has its counts and its verdict."""
        summary, statuses, new, failed = self.summary, Counter[str](), 0, 0
        for response in responses:
            yield response
            statuses[response.status] += 1
            new += response.new
            if response.new and response.failure:
                failed += 1
                if failed <= _MOST_SHOWN:
                    log.warning("%s, line %s: %s", self.file.name, response.line, response.failure)
            self.options.watch(summary)
        summary.rows = statuses.total()
        summary.ok, summary.truncated, summary.errors = (statuses[s] for s in ("ok", "truncated", "error"))
        summary.error_rate = failed / max(new, 1)
        if summary.error_rate > self.job.max_error_rate:
            summary.exit_code = TOO_MANY_ERRORS
            log.error(
                "%s of the %s new requests failed or had their format closed at `max_tokens`, which is more "
                "than `max_error_rate` (%s) allows. The output has a line for each.",
                *(f"{failed:,}", f"{new:,}", self.job.max_error_rate),
            )

    def _find_model(self, store: AnswerStore) -> LanguageModel:
        try:
            return pinned_model(self.job, None if self.options.fresh else store)
        except JobError as error:
            problem = str(error.__cause__ or error)
            if self.files.model:
                raise JobError(f"--model: {problem}") from error
            raise JobError(
                f"The model that {self.file.name} names: {problem} To use another, pass --model."
            ) from error

    def _stamp(self, model: LanguageModel) -> str:
        choices = [self.job.as_json(), self.files.model, self.files.describe_schemas]
        parts = [__version__, choices, model.identity, str(Path(self.file.path).resolve()), self.file.stamp]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _check_settings(settings: Sequence[str]) -> None:
    for setting in settings:
        key = setting.partition("=")[0]
        if key in ("model", "model.name"):
            raise JobError(f"--set {key}: use --model.")
        if key.partition(".")[0] not in SETTINGS:
            raise JobError(f"--set {key} does not apply to a batch file. {suggest(key, SETTINGS, 'keys')}")


def _open_output(name: str, file: InputFile) -> FileSink:
    path = Path(name).expanduser().absolute()
    if "://" in name or name == "-" or name.endswith("/") or (path.exists() and not path.is_file()):
        raise JobError(f"The output {name} should be a local file, such as results.jsonl.")
    if compression_of(name) or format_of(name) not in (None, "jsonl", "json"):
        raise JobError(f"The output {name} would hold plain JSON Lines. End its name in .jsonl.")
    if path.exists() and path.samefile(file.path):
        raise JobError(f"The output {name} is the input, whose requests would be lost. Name another file.")
    return FileSink(path, OutputSpec(path=str(path), format="jsonl"))
