"""The revision of each Hub model that a test or a benchmark loads, so that an upload changes no result."""

from collections.abc import Sequence
from pathlib import Path

from batchgen.job.file import load_job

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"

REVISIONS = {
    SMOL: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "31b70e2e869a7173562077fd711b654946d38674",
    SMOL_VLM: "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    GPT2: "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    EMBEDDER: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}


def pinned(name: str) -> dict[str, str]:
    """A job's `model` key. A folder, or a model that is not listed, gets no revision."""
    return {"name": name} | ({"revision": REVISIONS[name]} if name in REVISIONS else {})


def revision_setting(name: str) -> list[str]:
    return [f"model.revision={REVISIONS[name]}"] if name in REVISIONS else []


def pinned_settings(job: Path, settings: Sequence[str]) -> list[str]:
    """`settings`, and the revision of the model that they leave the job with, unless it names its own."""
    model = load_job(job, settings=settings).model
    return [*settings, *([] if model.revision else revision_setting(model.name))]
