"""A job's accuracy on quantized checkpoints, against the plain model that their own library unpacks them to.

pip install --no-deps --target LIBRARIES compressed-tensors loguru
PYTHONPATH=LIBRARIES python -m benchmarks.quantized extract.yaml:256
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from batchgen.job.file import load_job
from batchgen.model.language_model import LanguageModel, find_model, local
from benchmarks.measure import accuracy, run_job, valid_share
from benchmarks.models import pinned_settings
from benchmarks.packed import copy_texts
from benchmarks.workloads import job_parser
from tests.engine.models.quantized.record import FP8, INT4, compress

SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "4-bit": ("pack-quantized", INT4),
    "fp8": ("float-quantized", FP8 | {"strategy": "channel"}),
}
MOST_DIFFERENCE = 0.02


def write_both(source: LanguageModel, scheme: str, own: Path, unpacked: Path) -> None:
    source.source.fetch_weights()
    model = AutoModelForCausalLM.from_pretrained(source.checkpoint.folder, dtype=torch.float32)

    def save(folder: Path) -> None:
        copy_texts(source, folder)
        tensors = {name: x.clone() for name, x in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")

    compressor = compress(model, SCHEMES[scheme][0], **SCHEMES[scheme][1])
    save(own)
    compressor.update_config(str(own))
    compressor.decompress_model(model)
    for module in model.modules():
        module._parameters = {name: x for name, x in module._parameters.items() if name in ("weight", "bias")}
    save(unpacked)


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--only", choices=SCHEMES, action="append")
    arguments, missed = parser.parse_args(), False
    for job, rows in arguments.jobs:
        loaded = load_job(job, settings=pinned_settings(job, arguments.set))
        for scheme in arguments.only or SCHEMES:
            with tempfile.TemporaryDirectory() as scratch:
                folders = Path(scratch, "own"), Path(scratch, "unpacked")
                write_both(local(find_model(loaded.model, loaded.base)), scheme, *folders)
                tables = [run_job(job, rows, [*arguments.set, f"model={x}"], x).table for x in folders]
            ours, theirs = map(accuracy, tables)
            if ours is None or theirs is None:
                raise SystemExit(f"{job} has no `gold_` columns to compare with.")
            missed |= abs(ours - theirs) > MOST_DIFFERENCE
            figures = {"accuracy": round(ours, 4), "unpacked_by_library": round(theirs, 4)}
            about = {"job": job.stem, "rows": len(tables[0]), "weights": scheme}
            print(json.dumps(about | figures | {"valid": valid_share(job, tables[0])}), flush=True)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
