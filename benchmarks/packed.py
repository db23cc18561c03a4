"""The memory that a 4-bit model takes on a CPU, and its speed in full steps against `quantize: int8`.

python -m benchmarks.packed --group 128 --group 32 [--checkpoint some-Q4_K_M.gguf]

`--group` rounds `--model` to nearest, in the format of compressed-tensors. `--checkpoint` names a ready one.
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.selfcheck import sample_batch
from batchgen.engine.loader import load_model
from batchgen.engine.models.interface import BuiltModel
from batchgen.engine.pages import pages_for
from batchgen.engine.settings import EngineSettings, Precision
from batchgen.job.sections import ModelSpec
from batchgen.model.checkpoint import TOKENIZER_FILES
from batchgen.model.language_model import LanguageModel, find_model
from benchmarks.models import pinned

MOST_BYTES, LEAST_SPEED = 2e9, 0.8
SETTINGS = EngineSettings(device="cpu")
TOKENS_EACH = {"prompts": 64, "answers": 4}  # of a sequence in a step, whose last token gets all its logits


def find(name: str) -> LanguageModel:
    return find_model(ModelSpec.model_validate(pinned(name)), Path())


def copy_texts(model: LanguageModel, folder: Path) -> None:
    folder.mkdir()
    for name in filter(model.checkpoint.has, ("config.json", *TOKENIZER_FILES)):
        shutil.copyfile(model.checkpoint.folder / name, folder / name)


def write_rounded(model: LanguageModel, group: int, folder: Path) -> None:
    tensors = {name: x for file in model.source.fetch_weights() for name, x in load_file(file).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        groups = weight.float().unflatten(1, (-1, group))
        scales = (groups.abs().amax(2, keepdim=True) / 7.5).clamp(min=1e-8).bfloat16()
        values = groups.div_(scales).round_().clamp_(-8, 7).add_(8).to(torch.uint8).flatten(1)
        tensors[f"{name}_packed"] = (values[:, ::2] | values[:, 1::2] << 4).view(torch.int32)
        tensors[f"{name}_scale"], tensors[f"{name}_shape"] = scales[..., 0], torch.tensor(weight.shape)
    copy_texts(model, folder)
    save_file(tensors, folder / "model.safetensors")
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"weights": {"type": "int", "num_bits": 4, "group_size": group}}},
    }
    config = model.checkpoint.json("config.json") | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def full_batch(tokens_each: int) -> Batch:
    count, pages = SETTINGS.max_batch_tokens // tokens_each, pages_for(tokens_each)
    batch = sample_batch([(list(range(n * pages, (n + 1) * pages)), 0, tokens_each) for n in range(count)])
    tokens = torch.tensor(random.Random(0).choices(range(10_000), k=len(batch.tokens)), dtype=torch.int32)
    return replace(batch, tokens=tokens, choosers=(batch.positions == tokens_each - 1).nonzero()[:, 0].int())


def step_seconds(model: BuiltModel, batch: Batch) -> float:
    """Of processor time."""
    cache, start = model.new_cache(batch.page_tables.numel()), time.process_time()
    with torch.inference_mode():
        model.head(model.forward(batch, cache), None)
    return time.process_time() - start


def resident(kind: str) -> int:
    """Linux's count of this process's bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0])


def memory(name: str) -> dict[str, float]:
    """For a process of its own. The step's keys and values count too."""
    source = find(name).source
    before, start = resident("VmRSS"), time.process_time()
    model = load_model(source, SETTINGS, Precision())
    seconds, loaded = time.process_time() - start, resident("VmRSS")
    step_seconds(model, full_batch(TOKENS_EACH["prompts"]))
    peak = resident("VmHWM")
    sizes = {"idle_gb": before, "loaded_gb": loaded - before, "peak_gb": peak - before}
    return {key: round(size / 1e9, 2) for key, size in sizes.items()} | {"load_seconds": round(seconds, 1)}


def speeds(model: BuiltModel, int8: BuiltModel, rounds: int) -> dict[str, float]:
    """The median ratio of steps that are taken in turns."""
    ratios = {}
    for kind, tokens_each in TOKENS_EACH.items():
        batch = full_batch(tokens_each)
        turns = [step_seconds(int8, batch) / step_seconds(model, batch) for _ in range(rounds)]
        ratios[kind] = round(statistics.median(turns), 2)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--group", type=int, action="append", default=[])
    parser.add_argument("--checkpoint", action="append", default=[], help="a 4-bit release of the same model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    plain, missed = find(arguments.model), False
    int8 = load_model(plain.source, SETTINGS, Precision(quantize="int8"))
    with tempfile.TemporaryDirectory() as scratch:
        names = {name: name for name in arguments.checkpoint}
        for group in arguments.group or ([] if names else [128, 32]):
            write_rounded(plain, group, folder := Path(scratch, str(group)))
            names[f"groups of {group}"] = str(folder)
        for label, name in names.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as apart:
                sizes = apart.submit(memory, name).result()
            ratios = speeds(load_model(find(name).source, SETTINGS, Precision()), int8, arguments.rounds)
            met = sizes["peak_gb"] < MOST_BYTES / 1e9 and min(ratios.values()) >= LEAST_SPEED
            missed |= not met
            figures = {"weights": label, "kernels": int8.kernels_name, **sizes, "speed": ratios, "met": met}
            print(json.dumps(figures), flush=True)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
