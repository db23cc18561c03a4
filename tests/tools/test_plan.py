import json
import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from batchgen.job.file import load_job
from batchgen.tools.forecast import make_plan, timing, tokens
from tests.quality.support import documents, files_in, sentence
from tests.support.jobs import BATCHGEN, obj, require_tool
from tests.support.scripted import Replier

DOCUMENT_FIRST = "Passage: {{ document }}\nQuestion: {{ question }}"
QUESTION_FIRST = "Question: {{ question }}\nPassage: {{ document }}"


def plan(project, **options):
    return make_plan(load_job(project.file), **options)


def test_it_accounts_for_every_row(project, cli):
    project.rows(["a", "b"]).run()
    project.rows(["a", "b", "c", "c", "a", None, "moss " * 3000, "d"])
    result = cli("plan", project.file, "--json").json
    expected = {"rows": 8, "distinct_prompts": 4, "duplicates": 2, "stored_prompts": 2, "pending_prompts": 2}
    assert result | expected | {"skipped": 1, "too_long": 1, "sampled_prompts": None} == result
    assert [problem[:22] for problem in result["problems"]] == ["row 7: the prompt has "]
    assert result["columns"]["said"] == "string"

    summary = project.job(max_error_rate=1).run()
    assert summary.generated == result["pending_prompts"]
    assert summary.prompt_tokens - summary.shared_tokens == result["pending_prompt_tokens"]


def test_rows_that_will_be_cut_or_fail_are_named(project, cli):
    project.job(prompt="{{ text }} {{ 6 // id }}", on_overflow="truncate").rows(["a", "b", "moss " * 3000])
    text = cli("plan", project.file).stdout
    assert re.search(r"Cut to fit +1\nTemplate fails +1\n", text)
    assert "row 1: the prompt could not be made" in text and "row 3: the input was cut" in text


def test_token_counts_are_those_of_the_run(project):
    project.job(prompt=DOCUMENT_FIRST, schema=None, choices=["yes", "no"]).rows(**documents())
    planned, summary = plan(project), project.run(lambda prompt: "no")
    assert planned.prompt_tokens == summary.prompt_tokens
    assert planned.unique_prompt_tokens == pytest.approx(summary.computed_tokens, rel=0.01)


def test_the_largest_groups_come_first(project):
    large, small = "Alpha " + sentence(1, 30), "Beta " + sentence(2, 30)
    texts = [f"{large} {n}" for n in range(7)] + [f"{small} {n}" for n in range(3)] + ["lone"]
    groups = plan(project.rows(texts)).prefix_groups
    assert [(group.prompts, group.text) for group in groups] == [(7, large[:60]), (3, small[:60])]
    assert 30 <= groups[0].tokens <= len(large)


def test_a_big_table_is_sampled_and_says_so(project, cli, monkeypatch):
    project.job(prompt=DOCUMENT_FIRST).rows(**documents(count=600, questions=5, words=25))
    exact = plan(project)
    monkeypatch.setattr(tokens, "EXACT_PROMPTS", 1000)
    sampled = plan(project)
    assert (exact.sampled_prompts, sampled.distinct_prompts) == (None, 3000)
    assert 250 <= sampled.sampled_prompts <= 251
    assert sampled.prompt_tokens == pytest.approx(exact.prompt_tokens, rel=0.02)
    assert sampled.unique_prompt_tokens == pytest.approx(exact.unique_prompt_tokens, rel=0.05)
    assert re.search(
        r"about [\d,]+ \(from a random sample of 25\d prompts\)", cli("plan", project.file).stdout
    )


def test_it_says_what_the_other_order_would_save(project, cli):
    project.rows(**documents(count=20, words=80))
    good, poor = plan(project.job(prompt=DOCUMENT_FIRST)), plan(project.job(prompt=QUESTION_FIRST))
    assert good.advice == []
    [advice] = poor.advice
    promised = int(re.search(r"save about ([\d,]+) tokens", advice)[1].replace(",", ""))
    assert promised == pytest.approx(poor.unique_prompt_tokens - good.unique_prompt_tokens, rel=0.1)
    assert "`question` before `document`" in cli("plan", project.file).stderr

    remedy = re.search(r"\{\{.*\}\}", advice)[0]
    followed = plan(project.job(prompt=remedy))
    assert followed.advice == [] and followed.unique_prompt_tokens < poor.unique_prompt_tokens / 2


def test_a_long_instruction_after_the_row_is_mentioned(project):
    project.rows([f"row {n}" for n in range(20)])
    assert "Moving them before" in plan(project.job(prompt="{{ text }}\n" + sentence(0, 50))).advice[0]
    assert plan(project.job(prompt=sentence(0, 50) + "\n{{ text }}")).advice == []


def test_it_warns_of_labels_that_the_prompt_never_shows(project, cli):
    project.rows(["a hatchback"])
    project.job(prompt="What kind of thing is {{ text }}?", schema=obj(kind={"enum": ["carpet", "vehicle"]}))
    assert "never shows the labels `carpet`, `vehicle`" in cli("plan", project.file).stderr
    assert "the label `carpet`," in plan(project.job(system="Is it a Vehicle?")).advice[0]
    assert plan(project.job(system=None)).advice == []


def test_it_changes_nothing_in_the_state(project):
    project.job(prompt="{{ fields(question, document) }}").rows(**documents(2, 2, 3))
    plan(project, estimate=True, start_engine=Replier(lambda prompt: '{"said": "x"}'))
    assert not project.state.exists()
    project.run(limit=1)
    before = files_in(project.state)
    plan(project, estimate=True, start_engine=Replier(lambda prompt: '{"said": "x"}'))
    assert files_in(project.state) == before


def test_it_works_in_a_read_only_folder_and_loads_no_torch(project):
    project.rows(["a", "b"]).folder.chmod(0o555)
    # Root ignores permissions, unless it gives that power up.
    prefix = [require_tool("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    try:
        command = [*prefix, BATCHGEN, "plan", project.file, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
    finally:
        project.folder.chmod(0o755)
    assert json.loads(done.stdout)["distinct_prompts"] == 2
    assert "A run could not write its output" in done.stderr
    assert "pyarrow" in done.stderr and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_an_empty_table_needs_no_model(project, cli):
    assert "no prompt needs the model" in cli("plan", project.rows([]).file, "--estimate").stdout


class Clocked(Replier):
    """Time passes only in the model: a cost for each step, and one for each token."""

    now = 0.0

    def __call__(self, *arguments):
        engine = super().__call__(*arguments)
        forward = engine.model.forward

        def timed(batch, cache):
            self.now += 0.04 + 0.002 * len(batch.tokens)
            return forward(batch, cache)

        engine.model.forward = timed
        return engine


@pytest.mark.parametrize("prompt", [DOCUMENT_FIRST, "{{ question }}"])
def test_the_estimate_follows_from_a_small_sample(project, monkeypatch, prompt):
    project.job(prompt=prompt, system=sentence(0, 100), schema=obj(a={"type": "boolean"}, b={"enum": [1, 2]}))
    project.rows(**documents(count=160, questions=5, words=60))
    sampled, whole = (Clocked(lambda prompt: '{"a": true, "b": 2}') for _ in range(2))
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: sampled.now))
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 8)
    monkeypatch.setattr("batchgen.tools.forecast.plan.time", timing.time)
    estimate = plan(project, estimate=True, start_engine=sampled).estimate
    project.run(whole)
    assert estimate.sample_prompts < 200 and estimate.sample_seconds < 12
    assert estimate.run_seconds == pytest.approx(whole.now, rel=0.1)
