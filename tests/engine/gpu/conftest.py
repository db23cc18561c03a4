"""These tests run in Triton's interpreter, or on a real GPU with BATCHGEN_TEST_DEVICE=cuda."""

import importlib.util
import os
from dataclasses import replace

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    return torch.empty(0, device=os.environ.get("BATCHGEN_TEST_DEVICE", "cpu")).device


@pytest.fixture(scope="session", autouse=True)
def no_overflow_conditions():
    """A quarter of the interpreter's time goes to conditions that it asserts only when it is debugging."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


@pytest.fixture(scope="session", autouse=True)
def language_patched_once():
    """At each call within a kernel, the interpreter patches all of Triton's language again.

    A launch patches whatever the last one restored, and the patches of an inner call are never undone.
    """
    from triton.runtime.interpreter import InterpretedFunction

    patching, modules = InterpretedFunction.__call__, set()

    def call(self, *arguments, **named):
        if self.fn.__module__ in modules:
            return self.rewrite()(*arguments, **named)
        modules.add(self.fn.__module__)
        return patching(self, *arguments, **named)

    InterpretedFunction.__call__ = call
