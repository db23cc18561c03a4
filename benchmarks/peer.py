"""Answers a list of prompts with another engine. benchmarks/compare.py runs it with that engine's Python.

It imports nothing of batchgen's. Its arguments are the peer's name, a task file and a result file.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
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
    engine = peer.LLM(task["model"], max_model_len=task["context"], **best | task["options"])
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
    for name, value in (best | task["options"]).items():
        setattr(scheduler, name, value)
    engine = peer.ContinuousBatchingPipeline(task["converted"], scheduler, "CPU")
    sampling = peer.GenerationConfig(max_new_tokens=task["max_tokens"], apply_chat_template=False)
    if task["schema"]:
        text = json.dumps(task["schema"], ensure_ascii=False)
        sampling.structured_output_config = peer.StructuredOutputConfig(json_schema=text)

    def generate(prompts: list[str]) -> list[str]:
        return [each.m_generation_ids[0] for each in engine.generate(prompts, [sampling for _ in prompts])]

    return generate


def convert_for_openvino(task: dict[str, Any]) -> None:
    """Once for each model, and outside every clock."""
    if not Path(task["converted"], "openvino_model.bin").exists():
        export = [
            Path(sys.executable).with_name("optimum-cli"),
            "export",
            "openvino",
            "--model",
            task["model"],
        ]
        export += ["--task=text-generation-with-past", "--weight-format=fp16", task["converted"]]
        subprocess.run(export, check=True)


def main() -> None:
    name, task = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
    if name == "openvino":
        convert_for_openvino(task)
    began = time.perf_counter()
    generate = {"vllm": vllm, "openvino": openvino}[name](task)
    generate(task["prompts"][:1])
    warm = time.perf_counter()
    answers = generate(task["prompts"])
    result = {"answers": answers, "seconds": time.perf_counter() - warm, "startup": warm - began}
    Path(sys.argv[3]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
