"""A schema that is copied from a request, with the request's own keys around it."""

import pytest

from batchgen.errors import JobError
from tests.grammar.driver import load, obj

INNER = obj(name={"type": "string"})
NAMED = {"name": "x", "strict": True, "schema": INNER}
FORMAT = {"type": "json_schema", "json_schema": NAMED}
FUNCTION = {"name": "x", "description": "Finds a name", "parameters": INNER}
TOOL = {"type": "function", "function": FUNCTION}


@pytest.mark.parametrize(
    "wrapper",
    [
        *(NAMED, FORMAT, FUNCTION, TOOL, [TOOL], {"type": "function"} | FUNCTION, {"schema": INNER}),
        {"model": "m", "messages": [], "response_format": FORMAT},
        {"model": "m", "tools": [TOOL]},
        {"text": {"format": {"type": "json_schema"} | NAMED}},
        {"name": "x", "input_schema": INNER},
        {"name": "x", "inputSchema": INNER},
    ],
)
def test_a_wrapper_means_the_schema_inside(wrapper):
    answers = load(schema=wrapper)
    assert (answers.fingerprint, answers.warnings) == (load(schema=INNER).fingerprint, ())


def test_json_mode_means_any_object():
    assert load(schema={"type": "json_object"}).json_schema == {"type": "object"}


@pytest.mark.parametrize(
    "schema",
    [
        INNER | {"schema": {"type": "integer"}},
        {"type": "string", "parameters": INNER},
        {"name": {"type": "string"}, "parameters": INNER},
        {"text": {"type": "string"}},
    ],
)
def test_what_is_no_wrapper_stays_as_it_is(schema):
    answers = load(schema=schema)
    assert answers.json_schema == schema and answers.warnings


def test_several_tools_are_refused():
    with pytest.raises(JobError, match="a list of 2 tools"):
        load(schema={"tools": [TOOL, TOOL]})
