"""Checks of a model whose 4-bit matrices stay packed."""

import math
from unittest.mock import patch

from tests.engine.models.running import branching_prompts, run


def spy_on(kind, method):
    return patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def count_weights(spy):
    """Of the matrices that `packed_linear` was given."""
    return sum(math.prod(call.args[1].shape) for call in spy.call_args_list)


def assert_nearly_the_same(model, exact):
    actual, expected = (run(each, branching_prompts())[1][:, 0] for each in (model, exact))
    assert 0 < (actual - expected).norm() / expected.norm() < 0.05
