"""Drafts go through the real grammars here, in answers long enough to leave the states that rows share."""

import pytest

from tests.support.jobs import obj

WORD = {"type": "string", "pattern": "^[a-z]{120}$"}
LABELS = {"type": "array", "items": {"enum": ["good", "bad", "yes"]}, "uniqueItems": True, "minItems": 2}
TAGS = {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 2, "maxItems": 3}
FORMS = {
    "regex": {"regex": "[a-z]{150}"},
    "grammar": {"grammar": 'start: item item item\nitem: "(" /[a-z]{50}/ ")"'},
    "pattern": {"schema": obj(word=WORD, labels=LABELS)},
    "union": {"schema": obj(v={"anyOf": [obj(word=WORD, kind={"const": kind}) for kind in "ab"]})},
    "detours": {"schema": obj(n={"type": "integer", "maximum": 50}, tags=TAGS, m={"type": "number"})},
    "free keys": {"schema": {"type": "object", "additionalProperties": WORD, "minProperties": 2}},
}


@pytest.mark.parametrize("form", FORMS)
def test_speculation_changes_no_answer(project, form):
    project.job(**{"schema": None} | FORMS[form], max_tokens=400, max_error_rate=1).rows(list("abc"))
    project.job(engine={"speculate": "off"}).run(None)
    plain = project.table().to_pylist()
    summary = project.job(engine={"speculate": "always"}).run(None, fresh=True)
    assert summary.drafted_tokens and not summary.errors and project.table().to_pylist() == plain
