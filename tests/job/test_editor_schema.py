import json

import jsonschema
import pytest

from batchgen.errors import JobError
from batchgen.job.editor_schema import job_schema, job_schema_text
from batchgen.job.spec import Job
from batchgen.text.yamlfile import parse_yaml, read_yaml
from tests.support.jobs import ROOT

SCHEMA = job_schema()


def test_the_published_copy_is_current():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    published = json.loads((ROOT / "docs" / "job.schema.json").read_text())
    assert published == json.loads(job_schema_text()), (
        "python -m batchgen.job.editor_schema > docs/job.schema.json"
    )


def test_every_key_is_described():
    keys = [
        item for each in (SCHEMA, *SCHEMA["$defs"].values()) for item in each.get("properties", {}).items()
    ]
    assert [key for key, value in keys if not value.get("description")] == [], "see quality/job_schema.py"


@pytest.mark.parametrize("file", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda file: file.name)
def test_the_ready_jobs_are_valid(file):
    jsonschema.validate(read_yaml(file).value, SCHEMA)


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("model: {name: m, dtype: bf16, revision: main}", True),
        ("input: {path: a.csv, delimiter: ';', types: {n: integer}}", True),
        ("output: {database: a.duckdb, table: t}", True),
        ("keep: [a, b]", True),
        ("keep: {a: b}", True),
        ("keep: a", True),
        ("schema: schema.json", True),
        ("engine: {kv_cache: 2GB, speculate: true}", True),
        ("questions: {q: {prompt: p, choices: [a, 1, null]}}", True),
        ("promt: p", False),
        ("model: {nme: m}", False),
        ("model: {name: m, dtype: int3}", False),
        ("input: {path: a.csv, format: xls}", False),
        ("max_tokens: 0", False),
        ("top_p: 2", False),
        ("thinking: -1", False),
        ("on_overflow: cut", False),
        ("engine: {threads: many}", False),
        ("examples: [{input: {a: b}}]", False),
        ("questions: {q: {prompt: p, system: s}}", False),
    ],
)
def test_it_agrees_with_the_job_loader(text, valid):
    values = {"model": "m", "prompt": "p"} | parse_yaml(text, "job").value
    assert jsonschema.Draft202012Validator(SCHEMA).is_valid(values) == valid
    if valid:
        Job.parse(values)
    else:
        with pytest.raises(JobError):
            Job.parse(values)
