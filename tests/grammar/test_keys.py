"""A format that allows more than it did in the release keeps the fingerprint that it had there."""

from typing import Annotated

import numpy as np
import pydantic
import pytest

from tests.grammar.driver import load

WORD = Annotated[str, pydantic.Field(pattern=r"^\w+$")]


@pytest.mark.parametrize(
    ("form", "released"),
    [
        ({"regex": "(?!no\\b)[a-z ]+"}, "b22114c474288f3c"),
        ({"regex": "a\\sb"}, "cb7a0ce9a5e4c087"),
        ({"regex": "a\\b."}, "3f5ac3185c3ecbc4"),
        ({"regex": "[\\w\\W]+"}, "045763ab188b0259"),
        ({"regex": "(?i:ế)"}, "a9d0d2f295b6efa9"),
        ({"schema": {"type": "string", "pattern": "^(?:a\\sb)$"}}, "a080744bdbc64645"),
        ({"grammar": 'start: "<a>" /[^<]*/ "</a>"'}, "ca809759c461de20"),
        ({"choices": list(np.array([0.5, 1.5]))}, "5ede9cf374d91df8"),
        (
            {
                "schema": pydantic.create_model(
                    "M", a=(Annotated[WORD, pydantic.Field(max_length=60)], ...), b=(dict[WORD, int], ...)
                )
            },
            "738a7a6666135679",
        ),
    ],
)
def test_the_fingerprint_is_the_releases(form, released):
    answers = load(**form)
    assert answers.fingerprint[:16] == load(**answers.form).fingerprint[:16] == released
