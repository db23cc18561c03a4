"""Turns a request's options into a question. A file may vary them on every line, so few are kept."""

import json
import logging
from functools import lru_cache

from batchgen.errors import JobError
from batchgen.grammar import AnswerFormat, load_format
from batchgen.grammar.decoding.constraint import BudgetTooSmall
from batchgen.integrations.openai_batch.body import Body
from batchgen.integrations.openai_batch.lines import Refusal
from batchgen.integrations.openai_batch.stopping import TextUntil
from batchgen.job.sections import QuestionSpec
from batchgen.job.spec import Job
from batchgen.model.interface import Model
from batchgen.prompts.chat import Preamble
from batchgen.questions.question import Question

log = logging.getLogger(__name__)

DEFAULT_TEMPERATURE = 1.0  # the API's, where a job's is 0
DEFAULT_MAX_TOKENS = 4096
KEPT = 32
_GREEDY_BELOW = 1e-5
_MOST_WARNINGS = 8


class Questions:
    """A recipe is one line of text that holds all of a request's options, and so can wait on disk."""

    def __init__(self, job: Job, model: Model) -> None:
        self._job = job
        self._model = model
        self._warned: set[str] = set()
        # Both remember a refusal as well, since a whole file may repeat one wrong schema.
        self._question = lru_cache(KEPT)(self._make_question)
        self._format = lru_cache(KEPT)(self._make_format)
        self.plain = self._ask(load_format(base=job.base), QuestionSpec())
        self.plain.compile()  # a fault of the model's must not be blamed on each request

    def recipe(self, body: Body) -> str:
        job, form = self._job, body.form()
        if stops := sorted(set(filter(None, body.stop))):
            if not form:
                form = {"stop": stops, "keep_stop": body.include_stop_str_in_output}
            elif "schema" not in form or not all("\n" in stop for stop in stops):  # its JSON is one line
                problem = "`stop` could cut the answer out of its format. Remove one of the two."
                raise Refusal("unsupported_parameter", problem, "stop")

        usual = job.temperature if "temperature" in job.model_fields_set else DEFAULT_TEMPERATURE
        temperature = usual if body.temperature is None else body.temperature
        top_p = job.top_p if body.top_p is None else body.top_p
        top_k = job.top_k if body.top_k is None else body.top_k
        budget = body.max_completion_tokens or body.max_tokens or job.max_tokens or DEFAULT_MAX_TOKENS
        spec: dict[str, object] = {"max_tokens": budget}
        if temperature >= _GREEDY_BELOW and top_p:
            spec |= {
                "temperature": temperature,
                "top_p": top_p,
                "top_k": top_k if top_k and top_k > 0 else None,
                "seed": job.seed,  # a request's own goes into its samples' numbers, and needs no new question
            }
        spec |= {"continues": True} if body.continue_final_message else {}
        return f"{json.dumps(form)}\t{json.dumps(spec)}"

    def get(self, recipe: str) -> Question:
        if isinstance(found := self._question(recipe), Refusal):
            raise Refusal(found.code, str(found), found.param)
        return found

    def _make_question(self, recipe: str) -> Question | Refusal:
        form, _, spec = recipe.partition("\t")
        if isinstance(answer_format := self._format(form), Refusal):
            return answer_format
        options = json.loads(spec)
        continues = options.pop("continues", False)
        question = self._ask(answer_format, QuestionSpec(**options), continues=continues)
        try:
            question.compile()
        except JobError as error:
            param = "max_tokens" if isinstance(error, BudgetTooSmall) else "response_format"
            return Refusal("invalid_value", f"{error}.", param)
        return question

    def _make_format(self, text: str) -> AnswerFormat | Refusal:
        form = json.loads(text)
        try:
            made = TextUntil(**form) if "stop" in form else load_format(**form, base=self._job.base)
        except JobError as error:
            return Refusal("invalid_value", f"{str(error).rstrip('.')}.", "response_format")
        for warning in made.warnings:
            if warning not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(warning)
                log.warning("%s", warning)
        return made

    def _ask(self, answer_format: AnswerFormat, spec: QuestionSpec, *, continues: bool = False) -> Question:
        preamble = Preamble(conversation=True, continues=continues)
        return Question(self._model, self._job.model.precision, answer_format, spec, preamble)
