"""Binds a job to a model and a table's columns: which questions each row is asked, and in what words."""

import re
from collections.abc import Callable, Mapping, Sequence

import jinja2
import pyarrow as pa

from batchgen.errors import JobError
from batchgen.grammar import AnswerFormat, load_format
from batchgen.io.columns import match_name
from batchgen.io.sources.source import has_unreadable
from batchgen.job.locations import picture_folders
from batchgen.job.sections import QuestionSpec
from batchgen.job.spec import Job
from batchgen.model.interface import Model
from batchgen.prompts.chat import Preamble
from batchgen.prompts.picture_cells import PictureReader
from batchgen.prompts.shelves import MemoryShelf, Shelf
from batchgen.prompts.template import Arrange, RowTemplate, find_column, template_variables
from batchgen.questions.checks import load_check
from batchgen.questions.drawn import Drawn
from batchgen.questions.field_orders import FieldOrders
from batchgen.questions.prompter import Prompter, Wording
from batchgen.questions.question import Question
from batchgen.questions.tuned import other_than_tuned
from batchgen.text.yamlfile import Location

Formats = Mapping[str | None, AnswerFormat]

_PLACEHOLDER = re.compile(r"\{\{-?\s*[^\W\d][^{}\n]{0,80}\}\}|\{%-?\s*(?:if|for|set)\b[^{}\n]{0,80}%\}")


def load_formats(job: Job) -> Formats:
    formats = {}
    for name, spec in job.asked.items():
        with job.blame(*_place(name), next(iter(spec.forms), "schema")):
            formats[name] = load_format(**spec.forms, base=job.base)
    return formats


def runs_user_code(job: Job, formats: Formats) -> bool:
    """Whether Python code of the user's, which no key or stamp covers, has a say in the answers."""
    return any(spec.check or formats[name].has_objections for name, spec in job.asked.items())


def bind(
    job: Job,
    model: Model,
    formats: Formats,
    table: pa.Schema,
    arrange: Arrange | None = None,
    shelf: Shelf | None = None,
) -> list[Prompter]:
    """Without `arrange`, each `fields()` has the order in the job's state, or else the written one."""
    arrange = arrange or (lambda parts: FieldOrders.stored(job)(parts))
    with job.blame("model"):
        model.load_tokenizer()  # so that a fault in it is not blamed on a question
        if job.shows_pictures:
            model.picture_identity()
    pictures = PictureReader(picture_folders(job) if job.shows_pictures else (), shelf or MemoryShelf())
    return [
        _prompter(job, model, table, name, spec, formats[name], arrange, pictures)
        for name, spec in job.asked.items()
    ]


def bind_wording(
    job: Job,
    table: pa.Schema,
    name: str | None,
    answer_format: AnswerFormat,
    mark: Callable[[str], str],
    arrange: Arrange,
    pictures: PictureReader | None = None,
) -> Wording:
    """`mark` is applied to the templates' own text."""

    def template(source: str | None, schema: object, *location: str | int) -> RowTemplate | None:
        if source is None:
            return None
        with job.blame(*location, "prompt"):
            return RowTemplate(source, table, job.params, schema, mark, arrange, pictures)

    with job.blame("messages"):
        messages = find_column(table, job.messages) if job.messages else None
    with job.blame(*_place(name), "schema" if answer_format.quoted else "choices"):
        drawn = Drawn.of(answer_format, table)
    if name is None:
        return Wording(template(job.prompt, answer_format.json_schema), messages, drawn=drawn)
    # Nothing that differs by question may come before the shared part.
    own = template(job.asked[name].prompt, answer_format.json_schema, *_place(name))
    return Wording(template(job.prompt, None), messages, own, _description(job, answer_format), drawn)


def advice(job: Job, prompters: Sequence[Prompter]) -> list[str]:
    """What is allowed, but seldom meant."""
    notes = []
    if meant := _PLACEHOLDER.search(job.system or ""):
        notes.append(f"`system` is sent as written, so {meant[0]} is not filled in. Move it to `prompt`.")
    for prompter in prompters:
        question, found = prompter.question, list(prompter.question.format.warnings)
        if not prompter.wording.columns:
            found.append("The prompt uses no column, so every row gets the same answer.")
        if meant := _PLACEHOLDER.search(question.format.describe()):
            found.append(f"The answer's form is no template, so {meant[0]} in it is not filled in.")
        if (job.samples or 1) > 1 and not question.sampling.temperature:
            found.append("With no `temperature`, a row's samples are all the same. Try temperature: 0.8.")
        if question.spec.thinking and not question.compiled.constraint.thinking:
            found.append("The chat template leaves no place to think, so `thinking` has no effect.")
        found += other_than_tuned(job, prompter)
        notes += [f"{prompter.name}: {note}" if prompter.name else note for note in found]
    return notes


def prompt_variables(job: Job) -> list[str]:
    """The columns that a job asks for by name."""
    found = [job.messages] if job.messages else []
    for name, spec in {None: job, **job.asked}.items():
        with job.blame(*_place(name), "prompt"):
            found += template_variables(spec.prompt or "")
    drawn = (column for answer_format in load_formats(job).values() for column in answer_format.drawn)
    return list(dict.fromkeys([*found, *(name for name in drawn if not match_name(found, name))]))


def _place(name: str | None) -> Location:
    return () if name is None else ("questions", name)


def _description(job: Job, answer_format: AnswerFormat) -> str:
    return answer_format.describe() if job.system is None and job.chat else ""


def _prompter(
    job: Job,
    model: Model,
    table: pa.Schema,
    name: str | None,
    spec: QuestionSpec,
    answer_format: AnswerFormat,
    arrange: Arrange,
    pictures: PictureReader,
) -> Prompter:
    wording = bind_wording(job, table, name, answer_format, model.tokenizer.mark, arrange, pictures)
    system = job.system or (model.tokenizer.shield(_description(job, answer_format)) if name is None else "")
    examples = tuple(_example(job, model, wording, answer_format, n) for n in range(len(job.examples)))
    nearest = bool(job.labels and job.labels.nearest)
    conversation = job.messages is not None or nearest
    preamble = Preamble(system, examples, job.chat, conversation, nearest, pictures=wording.shows_pictures)
    with job.blame(*_place(name), "check"):
        check = load_check(spec.check, answer_format, job.base)
    if job.split and job.split.merge:  # the merge chooses by it
        spec = spec.model_copy(update={"confidence": True})
    question = Question(
        model, job.model.precision, answer_format, spec, preamble, check=check, shelf=pictures.shelf
    )
    try:
        with job.blame(*_place(name), "max_tokens" if spec.max_tokens else next(iter(spec.forms), "model")):
            compiled = question.compile()
    except jinja2.TemplateError as error:
        raise job.error(("model",), f"its chat template refuses these messages: {error}") from error

    fixed = len(compiled.encoder.encode(['[["user", ""]]' if preamble.conversation else ""])[0])
    if fixed >= compiled.prompt_limit:
        raise job.error(
            ("model",),
            f"its context of {model.context_length:,} tokens leaves no room for a row, after "
            f"{fixed:,} for the system message and examples and "
            f"{model.context_length - compiled.prompt_limit:,} for thinking and the answer. "
            "Shorten those, or use a model with a longer context.",
        )
    return Prompter(
        name,
        wording,
        question,
        job.on_overflow == "truncate",
        job.skip_empty,
        unreadable=has_unreadable(table),
    )


def _example(
    job: Job, model: Model, wording: Wording, answer_format: AnswerFormat, number: int
) -> tuple[str, str]:
    example, row = job.examples[number], {}
    with job.blame("examples", number, "input"):
        for column in wording.columns:
            if (given := match_name(list(example.input), column)) is None:
                raise JobError(f"needs `{column}`, which the prompt uses.")
            row[column] = example.input[given]
        try:
            asked = wording.render(row)
        except Exception as error:
            raise JobError(f"the prompt cannot be filled in with it: {error}.") from error
    with job.blame("examples", number, "output"):
        answered = answer_format.render_example(example.output)
        if wording.drawn and (problem := wording.drawn.problem(answered, row)):
            raise JobError(f"{problem}. Correct the example.")
    return model.tokenizer.shield(asked), model.tokenizer.shield(answered)
