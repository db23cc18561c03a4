"""A wrong job says where it is wrong and what to change, and an ordinary file is read as it was meant."""

import dataclasses

import pytest

from batchgen import JobError
from batchgen.job.file import load_job
from tests.support.jobs import obj

JOB = "model: m\ninput: in.csv\nprompt: |\n  Café “{{ text }}”\n  Why?\nchoices: [yes, no, 2026-01-02, 007]\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"promt": "x"}, r"job.yaml, line \d+: unknown key `promt`. Did you mean `prompt`\?"),
        ({"engine": {"thread": 2}}, r"line \d+: unknown key `engine.thread`. Did you mean `threads`"),
        ({"prompt": "{{ txet }}"}, r"line 4: prompt: the input has no column `txet`. Did you mean `text`"),
        ({"prompt": "{{ text }"}, r"line 4: prompt: line 1 of the template"),
        ({"prompt": "{{ text | nope }}"}, r"line 4: prompt: .*nope"),
        ({"prompt": "{text}"}, r"two braces"),
        ({"prompt": "{{ text.__class__ }}"}, r"sandbox"),
        ({"prompt": "{% include '/etc/hostname' %}"}, r"cannot include"),
        ({"prompt": "{{ params.day }}"}, r"--param day="),
        ({"prompt": None}, r"prompt: is missing"),
        ({"input": "nowhere.parquet"}, r"line 2: input: .*nowhere.parquet"),
        ({"output": None}, r"output: is missing"),
        ({"output": "out.xls"}, r"output: .*parquet"),
        ({"model": "./nowhere"}, r"line 1: model: there is no model folder"),
        ({"model": {"name": "m", "quantize": "int4"}}, r"model.quantize: .*int8"),
        ({"key": "idd"}, r"key: the input has no column `idd`"),
        ({"keep": ["nope"]}, r"keep: the input has no column `nope`"),
        ({"keep": {"id": "a", "text": "A"}}, r"keep: .* clash"),
        ({"choices": ["a"]}, r"`schema` and `choices` exclude each other"),
        ({"schema": obj(a={"type": "strng"})}, r"line 5: schema: .*strng"),
        ({"max_tokens": 0}, r"max_tokens: should be greater than 0"),
        ({"temperature": "warm"}, r"temperature: should be a valid number"),
        ({"examples": [{"input": {}, "output": {"said": ""}}]}, r"examples.0.input: needs `text`"),
        ({"examples": [{"input": {"text": ""}, "output": {"said": 1}}]}, r"examples.0.output: .*string"),
        ({"input": {"query": "SELECT '{{ params.x }}' AS text"}}, r"\$NAME"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_job_is_refused_before_the_engine_starts(project, change, message):
    with pytest.raises(JobError, match=message):
        project.rows(["a"]).job(**change).run()
    assert project.engine.starts == 0 and not project.output.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    (tmp_path / "job.yaml").write_bytes(JOB.replace("\n", newline).encode(encoding))
    job = load_job(tmp_path / "job.yaml")
    assert job.prompt == "Café “{{ text }}”\nWhy?\n"
    assert job.choices == ("yes", "no", "2026-01-02", "007")


BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n"
    for old, new in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a job file"),
        ("model: a\nmodel: b\n", "line 2"),
        ("model: m\nprompt: {{ text }}\n", "line 2.*quot"),
        ("model: m\n\tprompt: x\n", "line 2"),
        ("model: !!python/object/apply:os.getcwd []\n", "line 1"),
        (BOMB, "alias"),
        ("schema: &a {items: *a}\n", "alias"),
        ("schema: " + "[" * 5000 + "]" * 5000, "deep|nest"),
        ("system: " + "x" * 20_000_000, "limit|larger"),
    ],
    ids=range(9),
)
def test_broken_and_runaway_files(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(JobError, match=f"(?s){message}"):
        load_job(tmp_path / "job.yaml")


def test_settings_and_parameters_from_the_command_line(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.yaml").write_text(JOB + "params: {count: 1, code: x}\n")
    monkeypatch.chdir(tmp_path)
    settings = ["model.dtype=bf16", "engine.threads=3", "system=a: b", "input=other.csv"]
    job = load_job("jobs/job.yaml", settings=settings, params={"count": "7", "code": "007"}, output="o.csv")
    assert (job.model.name, job.model.dtype, job.engine.threads, job.system) == ("m", "bfloat16", 3, "a: b")
    assert (job.input.path, job.output.path) == (str(tmp_path / "other.csv"), str(tmp_path / "o.csv"))
    assert job.params == {"count": 7, "code": "007"} and job.base == tmp_path / "jobs"
    with pytest.raises(JobError, match="command line: unknown key `sytem`"):
        load_job("jobs/job.yaml", settings=["sytem=x"])


def test_a_mistyped_parameter_is_refused_and_an_unused_one_is_not(project):
    project.job(params={"day": "2026-01-31"})
    with pytest.raises(JobError, match="no parameter `dya`. Did you mean `day`"):
        load_job(project.file, params={"dya": "2026-02-01"})
    assert load_job(project.file, params={"region": "north"}).params["day"] == "2026-01-31"


def test_a_setting_inside_a_schema_file_is_refused(project):
    with pytest.raises(JobError, match="`schema` is not a map"):
        load_job(project.job(schema="venue.json").file, settings=["schema.properties.name.maxLength=20"])


def test_another_output_on_the_same_store_keeps_its_endpoint(project):
    project.job(output={"path": "s3://b/k.parquet", "endpoint": "http://127.0.0.1:9"})
    assert load_job(project.file, output="s3://b/trial.parquet").output.endpoint == "http://127.0.0.1:9"
    assert load_job(project.file, output="trial.parquet").output.endpoint is None


def test_a_job_object_keeps_a_schema_that_is_a_dataclass_instance(project):
    @dataclasses.dataclass
    class Regex:
        pattern: str

    job = load_job(project.keys | {"schema": Regex("a+")})
    assert load_job(job, settings=["seed=1"]).schema_ == Regex("a+")
