"""Compiles, with no GPU, every launch that an 8B model, a hybrid or a mixture of experts makes.

It prints what each needs, as JSON. It runs in a process of its own, since a
Triton that interprets cannot compile.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from batchgen.engine.kernels.interface import HeadNorm, Heads
from batchgen.engine.kernels.mixture import Stack
from batchgen.engine.kernels.packed import random_packed
from batchgen.engine.kernels.selfcheck import attention_inputs, sample_steps, typical_rule
from batchgen.engine.kernels.triton import experts, int4, kernels, recurrence, rowwise, sampling

OPTIONS = ("num_warps", "num_stages")


def launches(dtype, every_head_size):
    seen = []
    for module in (experts, int4, kernels, recurrence, rowwise, sampling):
        module.launch = lambda kernel, grid, *values, **named: seen.append((kernel, values, named))
    own, batch = kernels.TritonKernels(dtype), sample_steps()[1]
    layers = [Heads(32, 8, 128, 0.1)]
    if every_head_size:
        norm = HeadNorm(torch.ones(256), torch.ones(256), 1e-6)
        layers += [Heads(64, 8, 64, 0.1, 128, sinks=torch.ones(64)), Heads(16, 8, 256, 0.1, 1024, 50.0, norm)]
        layers += [Heads(8, 2, 512, 0.1)]
    for heads in layers:
        own.attention(heads, 32)(*attention_inputs(heads, len(batch.tokens), dtype), batch, batch.choosers)
    x = torch.zeros(2, 4096, dtype=dtype)
    own.add_rms_norm(x, x.float(), torch.ones(4096), 1e-5)
    own.gate(torch.zeros(2, 2 * 14336, dtype=dtype), "silu")
    ints = torch.zeros(1, 4008, dtype=torch.int32)
    sampling.pick_tokens(torch.zeros(1, 128256), ints, ints[0], torch.zeros(1, 4), torch.zeros(1, 2))
    rule = typical_rule(key_heads=16)  # Qwen3.5 9B's
    own.recurrence(rule, 1)(x, torch.tensor([[0, 2, -1, 0]], dtype=torch.int32))
    for tokens, hidden, inner, bias in ((1, 2048, 768, None), (99, 2880, 2880, x)):  # Qwen3 30B's, gpt-oss's
        shapes = (2 * inner, hidden), (hidden, inner)
        up, down = (Stack(torch.empty(1, *shape, dtype=dtype), bias) for shape in shapes)
        chosen = torch.zeros(tokens, 1, dtype=torch.int64)
        own.mixture(up, lambda x: x.chunk(2, dim=1)[0], down)(x.new_zeros(tokens, hidden), chosen, chosen)
    for rows, group in ((1, 32), (int4.FEW_ROWS + 1, 128)):
        own.packed_linear(random_packed(16, 4096, group), None, None)(x.new_zeros(rows, 4096))
    return seen


def compiled(kernel, values, named, capability):
    given = dict(zip(kernel.arg_names, values, strict=False)) | named
    options = {name: given.pop(name) for name in OPTIONS if name in given}
    constants = {name: x for name, x in given.items() if x is None or name in named}
    signature = {
        name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names
    }
    aligned = {  # as torch's allocations are, which is what lets Triton pipeline loads through shared memory
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if signature[name].startswith("*")
    }
    source = ASTSource(kernel, signature, constants, aligned)
    binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    return {
        "kernel": kernel.__name__,
        "dim": named.get("DIM"),
        "shared": binary.metadata.shared,
        "tensor_cores": "mma" in binary.asm["ptx"],
        "cubin": len(binary.asm["cubin"]),
    }


if __name__ == "__main__":
    capability = int(sys.argv[1])
    found = launches(torch.bfloat16, True) + [
        each for each in launches(torch.float16, False) if each[0].__name__ == "attend"
    ]
    print(json.dumps([compiled(*each, capability) for each in found]))
