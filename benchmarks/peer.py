"""Answers a list of prompts with another engine. benchmarks/compare.py runs it with that engine's Python.

It imports nothing of batchgen's. Its arguments are the peer's name, a task file and a result file.
The task's `bits` is 16 or 8. With no result file it only converts the weights, once for each model and width.
"""

import atexit
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

Generate = Callable[[list[str]], list[str]]


def vllm(task: dict[str, Any]) -> Generate:
    os.environ |= {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    }
    import vllm as peer

    best = {"dtype": "bfloat16", "block_size": 32, "max_num_seqs": 128, "enable_prefix_caching": True}
    model = task["converted"] if task["bits"] == 8 else task["model"]
    engine = peer.LLM(model, max_model_len=task["context"], **best | task["options"])
    sampling = {"temperature": 0, "max_tokens": task["max_tokens"]}
    if task["schema"]:
        sampling["structured_outputs"] = peer.sampling_params.StructuredOutputsParams(json=task["schema"])

    def generate(prompts: list[str]) -> list[str]:
        done = engine.generate(prompts, peer.SamplingParams(**sampling), use_tqdm=False)
        return [each.outputs[0].text for each in done]

    return generate


def openvino(task: dict[str, Any]) -> Generate:
    import openvino_genai as peer

    scheduler = peer.SchedulerConfig()
    best = {
        "cache_size": 4,
        "max_num_seqs": 128,
        "max_num_batched_tokens": 1024,
        "enable_prefix_caching": True,
    }
    if task["bits"] == 8:
        best["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 64
    options = best | task["options"]
    properties = {name: str(options.pop(name)) for name in list(options) if name.isupper()}  # the device's
    for name, value in options.items():
        setattr(scheduler, name, value)
    engine = peer.ContinuousBatchingPipeline(task["converted"], scheduler, "CPU", properties)
    sampling = peer.GenerationConfig(max_new_tokens=task["max_tokens"], apply_chat_template=False)
    if task["schema"]:
        text = json.dumps(task["schema"], ensure_ascii=False)
        sampling.structured_output_config = peer.StructuredOutputConfig(json_schema=text)

    def generate(prompts: list[str]) -> list[str]:
        return [each.m_generation_ids[0] for each in engine.generate(prompts, [sampling for _ in prompts])]

    return generate


def llamacpp(task: dict[str, Any]) -> Generate:
    """Its options are `llama-server`'s flags. Each slot keeps its last prompt, and the server older ones."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = {"parallel": 8, "threads": task["threads"]} | task["options"]
    flags |= {"model": f"{task['converted']}/model.gguf", "host": "127.0.0.1", "port": port}
    flags["ctx-size"] = flags["parallel"] * task["longest"]
    words = [str(word) for name, value in flags.items() for word in (f"--{name}", value) if word is not True]
    server = subprocess.Popen([Path(task["home"], "build/bin/llama-server"), *words])
    atexit.register(server.terminate)
    while server.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            break
        time.sleep(0.1)
    settings = {
        "temperature": 0,
        "samplers": ["temperature"],
        "n_predict": task["max_tokens"],
        "cache_prompt": True,
    }
    settings |= {"json_schema": task["schema"]} if task["schema"] else {}

    def answer(prompt: str) -> str:
        body = json.dumps(settings | {"prompt": prompt}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", body) as response:
            return str(json.load(response)["content"])

    slots = ThreadPoolExecutor(flags["parallel"])
    if task[
        "schema"
    ]:  # each slot computes the shared prefix for itself, which a large table would not notice
        list(slots.map(answer, task["prompts"][:1] * flags["parallel"]))
    return lambda prompts: list(slots.map(answer, prompts))


def convert_for_vllm(task: dict[str, Any], folder: Path) -> None:
    """8-bit weights with a scale for each channel, and activations with one for each token."""
    if task["bits"] == 16:
        return
    from safetensors.torch import load_file, save_file

    shutil.copytree(
        task["model"], folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True
    )
    tensors = {
        name: x for file in Path(task["model"]).glob("*.safetensors") for name, x in load_file(file).items()
    }
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = tensors[f"{name}_scale"] = tensors[name].float().abs().amax(1, keepdim=True) / 127
        tensors[name] = (tensors[name] / scales).round().char()
    save_file(tensors, folder / "model.safetensors")
    kind = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": kind | {"strategy": "channel"}}
    group["input_activations"] = kind | {"strategy": "token", "dynamic": True}
    method = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = method | {"config_groups": {"all": group}}
    (folder / "config.json").write_text(json.dumps(config))


def convert_for_openvino(task: dict[str, Any], folder: Path) -> None:
    export = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", task["model"]]
    form = "--weight-format=" + {16: "fp16", 8: "int8"}[task["bits"]]
    subprocess.run([*export, "--task=text-generation-with-past", form, folder], check=True)


def convert_for_llamacpp(task: dict[str, Any], folder: Path) -> None:
    script, form = Path(task["home"], "convert_hf_to_gguf.py"), {16: "f16", 8: "q8_0"}[task["bits"]]
    arguments = [task["model"], "--outtype", form, "--outfile", folder / "model.gguf"]
    subprocess.run([sys.executable, script, *arguments], check=True)


PEERS = {
    "vllm": (convert_for_vllm, vllm),
    "openvino": (convert_for_openvino, openvino),
    "llamacpp": (convert_for_llamacpp, llamacpp),
}


def prepare(name: str, task: dict[str, Any]) -> None:
    if not (folder := Path(task["converted"])).exists():
        (unfinished := Path(f"{folder}.unfinished")).mkdir(parents=True, exist_ok=True)
        PEERS[name][0](task, unfinished)
        unfinished.rename(folder)


def main() -> None:
    name, task = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
    if len(sys.argv) == 3:
        prepare(name, task)
        return
    began = time.perf_counter()
    generate = PEERS[name][1](task)
    # This leaves a shared prefix cached, which a large table would not notice, but not a whole long prompt.
    generate([task["prompts"][0] if task["schema"] else task["prompts"][0][1:]])
    warm = time.perf_counter()
    answers = generate(task["prompts"])
    result = {"answers": answers, "seconds": time.perf_counter() - warm, "startup": warm - began}
    Path(sys.argv[3]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
