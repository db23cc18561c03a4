"""The report, as text and as headless Chromium shows it."""

import re
import subprocess

import numpy as np
import pyarrow as pa
import pytest

from tests.quality.support import says, write_output
from tests.support.jobs import obj, require_tool

HOSTILE = "</td><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">{{ 7*7 }}"
SECTIONS = ["statuses", "throughput", "tokens", "eval", "confusions", "confidence", "thresholds"]
SECTIONS += ["fields", "doubts", "failures"]


@pytest.fixture
def page(project, cli):
    texts = [HOSTILE, "a heron", "moss " * 3000, None]
    project.job(schema=obj(kind={"enum": ["bird", "<b>plant</b>"]}), confidence=True, max_error_rate=1)
    project.rows(texts, gold_kind=["bird", "bird", "<b>plant</b>", None])
    project.run(says({HOSTILE: {"kind": "<b>plant</b>"}, "a heron": {"kind": "bird"}}))
    written = cli("report", project.file, "--json").json
    assert written["rows"] == 4 and written["accuracy"] == pytest.approx(1 / 3)
    return project.output.with_name("answers.report.html")


def test_it_has_every_section_escapes_row_text_and_loads_nothing(page):
    html = page.read_text()
    assert re.findall(r'<section id="(\w+)"', html) == SECTIONS
    assert "&lt;script&gt;" in html and "{{ 7*7 }}" in html
    assert not re.search(r"<script|<img|<b>plant|https?://|@import|url\(", html)


@pytest.mark.slow
def test_chromium_shows_row_text_as_text(page, tmp_path):
    options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
    options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    browser = require_tool("chromium", "chromium-browser", "google-chrome")
    done = subprocess.run([browser, *options, page.as_uri()], capture_output=True, text=True, timeout=120)
    assert "<title>job: batchgen report</title>" in done.stdout, done.stderr
    assert re.findall(r'<section id="(\w+)"', done.stdout) == SECTIONS
    assert "&lt;script&gt;document.title" in done.stdout and "<script" not in done.stdout


@pytest.mark.slow
def test_a_million_rows_give_a_small_page(project, cli):
    count, random = 1_000_000, np.random.default_rng(0)
    texts = pa.array(np.arange(count)).cast(pa.string())
    project.job(confidence=True).rows(text=texts, gold_said=texts)
    write_output(
        project,
        text=texts,
        gold_said=texts,
        said=texts.take(random.integers(count, size=count)),
        _status=pa.array(["ok", "error"]).take((np.arange(count) % 7 == 0).astype(int)),
        _error=texts,
        _confidence=pa.StructArray.from_arrays([random.random(count)], ["said"]),
    )
    written = cli("report", project.file, "--json").json
    assert written["rows"] == count and written["bytes"] < 2_000_000


def test_a_job_that_has_not_run_is_told_to(project, cli):
    assert "Run the job first" in cli("report", project.rows(["a"]).file, exit_code=2).stderr


@pytest.fixture
def section(project, cli):
    def text_of(name):
        cli("report", project.file, "--html", path := project.folder / "report.html")
        found = re.search(f'<section id="{name}".*?</section>', path.read_text(), re.DOTALL)
        return " ".join(re.sub("<[^>]+>", " ", found[0]).split())

    return text_of


def stop_while_publishing(project):
    def watch(summary):
        if summary.phase == "publishing":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        project.run(watch=watch)


def test_throughput_is_that_of_the_runs_behind_the_output(project, section):
    project.rows(list("abcde")).run()
    stop_while_publishing(project.job(system="Other.").rows([f"u{n}" for n in range(40)]))
    assert " 5 generated" in section("throughput")
    project.run()
    assert " 40 generated" in section("throughput")
    project.job(system="Third.").rows(list("xyz")).run()
    assert " 3 generated" in section("throughput")
    project.output.unlink()
    project.run()
    assert " 3 generated" in section("throughput")
    project.job(system="Answer.").rows(list("abcde")).run()
    assert "records no run" in section("throughput")


def test_a_fresh_run_resumes_nothing(project, section):
    stop_while_publishing(project.rows(list("abc")))
    project.run(fresh=True)
    assert " 3 generated" in section("throughput")


@pytest.mark.parametrize("output", ["out/a.parquet", "out/a.csv"])
def test_empty_answers_are_not_null(project, section, output):
    project.job(output=output).rows(["a", "b"]).run(lambda prompt: '{"said": ""}')
    assert section("fields").endswith("empty 2")


def test_rows_that_all_failed_are_not_said_to_agree_with_their_gold(project, section):
    write_output(project, said=pa.nulls(1, pa.string()), gold_said=["a"], _status=["error"])
    assert section("confusions").endswith("No row that has gold was answered.")


@pytest.mark.parametrize(
    ("first", "label"), [(1990, "from 1992 "), (4006381333931, "from 4,006,381,333,932 ")]
)
def test_histogram_labels_of_years_and_long_integers(project, section, first, label):
    write_output(project.job(schema=obj(n={"type": "integer"})), n=range(first, first + 30))
    assert label in section("fields")


def test_it_shows_the_baseline_f1_warnings_and_the_labels_left_out(project, section):
    project.job(schema=obj(day={"type": ["string", "null"]}))
    gold, source = ["<b>"] * 3 + [None] * 8, ["label"] + ["model"] * 10
    write_output(project, day=["<b>", "x"] + [None] * 9, gold_day=gold, _source=source)
    text = section("eval")
    assert "Baseline Precision Recall F1 Cells day 80.0% 49.0–94.3 80.0% 0.00 0.00 0.00 10" in text
    assert "no better than the baseline" in text and "Left out 1 row whose" in text
