"""`{{ fields(a, b) }}`"""

import random
from itertools import permutations

import pyarrow as pa
import pytest

from batchgen.errors import JobError
from batchgen.io.sources.source import ArrowSource
from batchgen.job.file import load_job
from batchgen.model.language_model import find_model
from batchgen.prompts.ordering import Part, Sharing
from batchgen.prompts.template import RowTemplate, template_variables
from batchgen.questions.binding import bind, load_formats
from batchgen.questions.field_orders import FieldOrders
from batchgen.tools.preview import preview
from tests.quality.support import documents, sentence
from tests.support.scripted import last_user_turn


def render(source, **row):
    table = pa.table({k: [v] for k, v in row.items()}).schema
    return RowTemplate(source, table, {"n": 3}, None, str, FieldOrders(None)).render(row)


def first_labels(project):
    return {last_user_turn(prompt).partition(":")[0] for prompt in project.engine.prompts}


@pytest.fixture
def asking(project):
    return project.job(prompt="{{ fields(question, document) }}", schema=None, choices=["yes", "no"])


def run(project, **options):
    return project.run(lambda prompt: "yes", **options)


def test_each_line_is_labelled():
    row = {"a": "x", "b": None, "c d": [1, 2], "e": {"f": "g"}}
    source = "{{ fields(a|upper, b, row['c d'], e.f, Twice=a ~ a, N=params.n) }}."
    assert render(source, **row) == "a: X\nb: \nc d: [1, 2]\nf: g\nTwice: xx\nN: 3."


def test_a_column_may_be_called_fields():
    assert render("{{ fields }} {{ fields(fields) }}", fields="f") == "f fields: f"


def test_it_works_on_a_loop_variable():
    source = "{% for i in items %}{{ fields(i.b, i.a) }};{% endfor %}"
    assert render(source, items=[{"a": 1, "b": 2}]) == "b: 2\na: 1;"


def test_callers_with_no_table_learn_its_columns():
    assert template_variables("{{ fields(b, A=a, C=row['c d']) }} {{ params.x }}") == ["b", "a", "c d"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("fields()", "takes a list of columns"),
        ("fields(*a)", "takes a list of columns"),
        ("fields('a')", r"Write row\['a'\]"),
        ("fields(a, a)", "two lines labelled `a`"),
        ("fields(a + a)", "needs a label"),
        ("fields(a, b)", "no column `b`"),
    ],
)
def test_a_wrong_call_says_what_to_write(call, message):
    with pytest.raises(JobError, match=message):
        render(f"{{{{ {call} }}}}", a="x")


@pytest.mark.parametrize("seed", range(15))
def test_the_order_is_the_best_of_all(seed):
    generator = random.Random(seed)
    pools = [[f"{n:0{generator.randint(2, 60)}}" for n in range(generator.randint(1, 30))] for _ in "abcd"]
    columns = {name: generator.choices(pool, k=60) for name, pool in zip("abcd", pools, strict=True)}
    rows = list(zip(*columns.values(), strict=True))

    def cost(order):
        prefixes = {tuple(row[i] for i in order[:end]) for row in rows for end in range(1, 5)}
        return sum(len(prefix[-1]) + 1 for prefix in prefixes)

    best = Sharing(ArrowSource(pa.table(columns)), [Part(name, (name,)) for name in columns]).best()
    assert cost(best) == min(map(cost, permutations(range(4))))


def test_with_nothing_to_share_the_written_order_stands(asking):
    run(asking.rows(question=["a", "b"], document=["a long one", "another long one"]))
    assert first_labels(asking) == {"question"}


def test_the_first_run_fixes_the_order(asking):
    table = documents()
    run(asking.rows(**table))
    assert first_labels(asking) == {"document"}

    # Now the question is by far the more widely shared.
    more = {"document": [str(n) for n in range(40)], "question": [sentence(0, 60)] * 40}
    summary = run(asking.rows(**{name: table[name] + more[name] for name in table}))
    assert (summary.generated, summary.reused, first_labels(asking)) == (40, 24, {"document"})

    run(asking, fresh=True)
    assert first_labels(asking) == {"question"}
    assert run(asking.job(max_error_rate=0.5)).generated == 0


def test_a_trial_uses_the_order_of_the_whole_table(asking):
    asking.rows(**documents())
    assert "user\ndocument: " in preview(load_job(asking.file), 1, answers=False).rows[0].prompts[0].prompt
    run(asking, limit=1)
    assert run(asking).reused == 1


@pytest.mark.parametrize(("rows", "limit"), [(2, 2), (0, None)])
def test_a_trial_or_an_empty_table_fixes_nothing(asking, rows, limit):
    asking.rows(
        question=pa.array(["a", "b"][:rows], "string"), document=pa.array(["c", "d"][:rows], "string")
    )
    run(asking, limit=limit)
    run(asking.rows(**documents()))
    assert first_labels(asking) == {"document"}


def test_examples_have_the_same_order(asking):
    run(
        asking.job(examples=[{"input": {"question": "Q", "document": "D"}, "output": "no"}]).rows(
            **documents()
        )
    )
    assert all("document: D\nquestion: Q<|im_end|>" in prompt for prompt in asking.engine.prompts)


def test_without_a_table_the_order_is_the_stored_one_or_the_written_one(asking):
    def rendered(job):
        table = pa.schema([("question", pa.string()), ("document", pa.string())])
        [prompter] = bind(job, find_model(job.model, job.base), load_formats(job), table)
        return prompter.wording.render({"question": "Q", "document": "D"})

    assert rendered(load_job(asking.file)) == "question: Q\ndocument: D"
    run(asking.rows(**documents()))
    assert rendered(load_job(asking.file)) == "document: D\nquestion: Q"
    assert rendered(load_job(asking.job(input=None, output=None).file)) == "question: Q\ndocument: D"


def test_an_order_belongs_to_the_columns_behind_its_labels(asking):
    run(asking.job(prompt="{{ fields(A=question, B=document) }}").rows(**documents()))
    assert first_labels(asking) == {"B"}
    run(asking.job(prompt="{{ fields(A=document, B=question) }}"))
    assert first_labels(asking) == {"A"}


def test_writing_another_order_counts_only_where_nothing_is_shared(asking):
    run(asking.rows(**documents()))
    assert run(asking.job(prompt="{{ fields(document, question) }}")).generated == 0
    run(asking.job(prompt="{{ fields(a, b) }}").rows(a=["1", "2"], b=["3", "4"]))
    run(asking.job(prompt="{{ fields(b, a) }}"))
    assert first_labels(asking) == {"b"}


def test_a_caller_finds_the_order_whatever_its_spelling_and_with_parameters_left_open(asking):
    asking.job(output="out/{{ params.day }}.parquet", params={"day": "mon"})
    run(asking.rows(**{name.title(): values for name, values in documents().items()}))
    job, table = load_job(asking.job(params=None).file), pa.table({"question": ["Q"], "document": ["D"]})
    [prompter] = bind(job, find_model(job.model, job.base), load_formats(job), table.schema)
    assert prompter.wording.render(table.to_pylist()[0]) == "document: D\nquestion: Q"
