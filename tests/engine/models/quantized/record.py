"""Writes fixtures/: a random matrix as each format's own library packs it, and as that library unpacks it.

pip install --no-deps --target LIBRARIES auto-gptq auto-round autoawq compressed-tensors loguru
PYTHONPATH=LIBRARIES python tests/engine/models/quantized/record.py
"""

import json
import sys
import tempfile
from importlib import import_module, metadata, util
from pathlib import Path

import torch
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP = 32, 64, 32


def alone(name):
    """Imports a module without running its packages, which need a GPU's libraries."""
    for end in range(1, name.count(".") + 1):
        package = ".".join(name.split(".")[:end])
        sys.modules.setdefault(package, util.module_from_spec(util.find_spec(package)))
    return import_module(name)


def on_a_grid(bits, groups, lowest_zero=0):
    """A layer whose weights need no rounding, and its scales and zero points."""
    scales = (torch.rand(OUTPUTS, int(groups.max()) + 1) / 100 + 0.01).half().float()
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape).float()
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    layer.weight.data = (torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def awq():
    gemm = alone("awq.modules.linear.gemm")
    layer, scales, zeros = on_a_grid(4, torch.arange(INPUTS) // GROUP)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    expected = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
    return (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
        packed.state_dict(),
        expected,
    )


def gptq(bits, size):
    groups = torch.randperm(INPUTS) // (size if size > 0 else INPUTS)
    module = alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    packed = module.QuantLinear(bits, size, INPUTS, OUTPUTS, False, weight_dtype=torch.float32)
    packed.pack(*on_a_grid(bits, groups, lowest_zero=1), groups.int())
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": True}
    return settings, packed.state_dict(), packed(torch.eye(INPUTS)).T


def gptq_v2():
    alone("auto_round.utils.bit_packing")
    sys.modules["auto_round.utils"].get_packing_device = torch.device
    packed = alone("auto_round_extension.torch.qlinear_torch").QuantLinear(4, GROUP, INPUTS, OUTPUTS, False)
    packed.device = "cpu"
    packed.pack(*on_a_grid(4, torch.arange(INPUTS) // GROUP), device="cpu")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "checkpoint_format": "gptq_v2"}
    return settings, packed.state_dict(), packed.float()(torch.eye(INPUTS)).T


def compress(model, format=None, **weights):
    """Rounds a model's matrices to nearest, in place, and gives the library's compressor."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    args = quantization.QuantizationArgs(**weights)
    groups = {"group_0": quantization.QuantizationScheme(targets=["Linear"], weights=args)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        (outputs, inputs), weight = layer.weight.shape, layer.weight.data
        block = args.block_structure or (
            outputs if args.strategy == "tensor" else 1,
            args.group_size or inputs,
        )
        high, low = (torch.max_pool2d(x[None], block, ceil_mode=True)[0] for x in (weight, -weight))
        for name, value in zip(
            ("weight_scale", "weight_zero_point"), calculate_qparams(-low, high, args), strict=True
        ):
            if (own := getattr(layer, name, None)) is not None:
                own.data = value.reshape(own.shape).to(own.dtype)
    compressor = ModelCompressor.from_pretrained_model(model, format)
    compressor.compress_model(model)
    return compressor


def compressed_tensors(format, **weights):
    model = torch.nn.Sequential(torch.nn.Linear(INPUTS, OUTPUTS, bias=False))
    model[0].weight.data += 0.05  # so that zero points matter
    compressor = compress(model, format, **weights)
    parts = {name: tensor.clone() for name, tensor in model[0].state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    return settings, parts, model[0].weight.data


FP8, INT4 = {"type": "float", "num_bits": 8}, {"num_bits": 4, "group_size": GROUP}
CASES = {
    "awq": ("autoawq", awq),
    "gptq-2": ("auto-gptq", lambda: gptq(2, GROUP)),
    "gptq-4": ("auto-gptq", lambda: gptq(4, GROUP)),
    "gptq-8-channel": ("auto-gptq", lambda: gptq(8, -1)),
    "gptq-v2": ("auto-round", gptq_v2),
} | {
    name: ("compressed-tensors", lambda kind=kind, own=own: compressed_tensors(f"{kind}-quantized", **own))
    for name, kind, own in [
        ("fp8-tensor", "float", FP8 | {"strategy": "tensor"}),
        ("fp8-channel", "float", FP8 | {"strategy": "channel"}),
        ("fp8-block", "float", FP8 | {"strategy": "block", "block_structure": [24, 24]}),
        ("int8-asymmetric", "int", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("packed-4", "pack", INT4),
        ("packed-4-asymmetric", "pack", INT4 | {"symmetric": False}),
        ("packed-8", "pack", {"num_bits": 8, "strategy": "channel"}),
    ]
}


def record(name):
    torch.manual_seed(0)
    library, make = CASES[name]
    settings, parts, expected = make()
    tensors = {f"up_proj.{part}": tensor for part, tensor in parts.items()} | {"expected": expected}
    about = {"quantization_config": json.dumps(settings), "library": f"{library} {metadata.version(library)}"}
    file = Path(__file__).parent / "fixtures" / f"{name}.safetensors"
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, file, about)


if __name__ == "__main__":
    for each in CASES:
        record(each)
