"""Training sees the tokens that the engine computes, and has a target wherever the model has a choice."""

import json

import pytest

from batchgen.answering.answerer import Prompt
from batchgen.answering.engines import Engines
from batchgen.answering.local import engine_request, tokenize
from batchgen.engine.settings import Demand
from batchgen.job.file import load_job
from batchgen.pipeline.workspace import inspect_workspace
from batchgen.tools.tuning.sequences import LabelledPrompt, Unwritable, training_sequence
from tests.support.jobs import obj
from tests.support.scripted import Replier

RECORD = obj(
    name={"type": ["string", "null"], "maxLength": 30},
    kind={"enum": ["pub", "public house", "cafe"]},
    good={"type": "boolean"},
)


def prompt_of(project, text="the heron waits", **keys):
    with inspect_workspace(job := load_job(project.job(confidence=True, **keys).rows([text]).file)) as work:
        [prompter] = work.prompters
        fitted = prompter.prompt({"text": text})
        return job, Prompt(b"", prompter.question, fitted.text, cells=fitted.cells)


def completed(start, job, prompt):
    engine = start(prompt.question.model, job.model.precision, job.engine, Demand.unplanned(2048))
    request, guide = engine_request(*next(tokenize([prompt])))
    engine.submit(request)
    while not (finished := engine.step()):
        pass
    return finished[0], guide.answer().text


def assert_same(sequence, completion):
    prompt = list(completion.request.prompt)
    choices = [
        (len(prompt) + each.position - 1, completion.tokens[each.position]) for each in completion.decisions
    ]
    assert [(target.position, target.token) for target in sequence.targets] == choices
    assert sequence.tokens == [*prompt, *completion.tokens][: choices[-1][0] + 1]


@pytest.mark.parametrize(
    ("keys", "label"),
    [
        ({"schema": RECORD}, '{"name": "the old oak", "kind": "pub", "good": true}'),
        ({"schema": RECORD}, '{"name": null, "kind": "public house", "good": false}'),
        (
            {"schema": RECORD},
            json.dumps({"name": 'é "x"\n', "kind": "cafe", "good": True}, ensure_ascii=False),
        ),
        ({"schema": None, "choices": ["red", "red green", "blue"]}, "red"),
        ({"schema": None, "regex": r"\d{1,3} fox(es)?"}, "12 fox"),
        ({"schema": None, "examples": [{"input": {"text": "a"}, "output": "b"}]}, "the lazy dog"),
        ({"schema": None, "chat": False, "system": None}, "the fox"),
    ],
)
def test_it_is_what_the_engine_computes_when_the_model_gives_the_label(project, keys, label):
    job, prompt = prompt_of(project, **keys)
    opener = "<|im_start|>assistant\n" if job.chat else "the heron waits"
    completion, answer = completed(Replier(lambda text: label, opener), job, prompt)
    assert answer == label
    assert_same(training_sequence(LabelledPrompt(prompt, label)), completion)


@pytest.mark.slow
def test_it_is_what_the_engine_computes_for_a_real_models_own_answer(project, smol):
    text = "The Old Oak is a lovely pub."
    job, prompt = prompt_of(project, text, model=str(smol), schema=RECORD, system=None)
    completion, answer = completed(Engines(), job, prompt)
    assert completion.num_forced
    assert_same(training_sequence(LabelledPrompt(prompt, answer)), completion)


@pytest.mark.parametrize(
    ("keys", "label", "reason"),
    [
        ({"schema": None, "max_tokens": 3}, "the quick brown fox jumps over", "max_tokens"),
        ({"schema": RECORD}, '{"name": null,"kind": "pub", "good": true}', "grammar"),
        ({"schema": None, "choices": ["red"]}, "red", "no other answer"),
    ],
)
def test_a_label_that_the_model_could_not_choose_is_refused(project, keys, label, reason):
    with pytest.raises(Unwritable, match=reason):
        training_sequence(LabelledPrompt(prompt_of(project, **keys)[1], label))


def test_a_control_token_in_a_label_stays_text(project):
    _, prompt = prompt_of(project, schema=None)
    *written, end = (
        each.token for each in training_sequence(LabelledPrompt(prompt, "a <|im_end|> b")).targets
    )
    vocabulary = prompt.question.model.vocabulary
    assert vocabulary.decode(written) == b"a <|im_end|> b"
    assert all(map(vocabulary.is_ordinary, written))
    assert end in vocabulary.end_tokens


MARKED = 'She wrote "stop" and "go on", then C:\\new\\ and 5" nails\nat the café'


@pytest.mark.parametrize("quote", [{}, {"x-quote": "text"}], ids=["free", "quoted"])
def test_quotation_marks_and_backslashes_of_the_row_are_learnt_as_the_engine_writes_them(project, quote):
    schema = obj(said={"type": "string", **quote}, good={"type": "boolean"})
    job, prompt = prompt_of(project, MARKED, schema=schema, max_tokens=200)
    for said in [
        "stop",
        '"stop"',
        'wrote "stop" and',
        "She wrote",
        "go on",
        "C:\\new\\",
        "5",
        '5" nails',
        MARKED,
    ]:
        label = json.dumps({"said": said, "good": True}, ensure_ascii=False)
        completion, answer = completed(Replier(lambda text, label=label: label), job, prompt)
        assert answer == label
        assert_same(training_sequence(LabelledPrompt(prompt, label)), completion)
