"""A pytest plugin that sends every native kernel call, with the memory it points to, to foreign.cpp.

The ordinary kernel tests then check a build for another processor, or one under a sanitizer.
FOREIGN_KERNELS holds JSON: each instruction set's name, and the command that runs its build.
"""

import ctypes
import gc
import json
import os
import struct
import subprocess
from functools import cache

import torch

from batchgen.engine.kernels import builds, library

COMMANDS = json.loads(os.environ["FOREIGN_KERNELS"])


class Symbols(dict):
    """Stands in for the loaded library."""

    def __init__(self, build):
        self.process = subprocess.Popen(COMMANDS[build], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __missing__(self, name):
        return lambda reference=None, threads=None: self.call(name, reference and reference._obj)

    def call(self, name, arguments):
        message = counted(name.encode()) + counted(bytes(arguments or b""))
        if arguments is None:
            return struct.unpack("q", self.exchange(message, 8))[0]
        buffers, pointers = memory_of(arguments)
        message += numbers(len(buffers)) + b"".join(counted(ctypes.string_at(*each)) for each in buffers)
        message += numbers(len(pointers), *(number for pointer in pointers for number in pointer))
        reply = self.exchange(message, sum(size for _, size in buffers))
        for start, size in buffers:
            if reply[:size] != ctypes.string_at(start, size):  # an input may be mapped read-only
                ctypes.memmove(start, reply, size)
            reply = reply[size:]
        return None

    def exchange(self, message, size):
        self.process.stdin.write(message)
        self.process.stdin.flush()
        reply = self.process.stdout.read(size)
        assert len(reply) == size, "the kernel crashed"
        return reply


def memory_of(arguments):
    """The tensors' storages that a struct points into, and each pointer as (field, storage, offset)."""
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
    spans = {(storage.data_ptr(), storage.nbytes()) for storage in storages}
    buffers, pointers = [], []
    for name, kind in arguments._fields_:
        if kind is ctypes.c_void_p and (address := getattr(arguments, name)):
            holders = [(start, size) for start, size in spans if start <= address < start + size]
            span = max(holders, key=lambda span: span[1], default=(address, 0))
            buffers += [span] * (span not in buffers)
            pointers.append((getattr(type(arguments), name).offset, buffers.index(span), address - span[0]))
    return buffers, pointers


def numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def counted(data):
    return numbers(len(data)) + data


def connect(self, build, symbols=cache(Symbols)):  # noqa: B008
    self.build, self._symbols = build, symbols(build)


def pytest_runtest_setup():
    gc.freeze()  # which leaves `gc.get_objects` only this test's own


builds.usable_builds = lambda: list(COMMANDS)
library.Library.__init__ = connect
