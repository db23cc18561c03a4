"""Notes the prompts that an adapter was tuned on, and says when a job gives it others."""

import hashlib
import json
from collections.abc import Iterator

from batchgen.io.disk import read_json
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel
from batchgen.questions.prompter import Prompter

TUNING_RECORD = "tuning.json"  # in the adapter's folder


def prompt_record(job: Job, prompter: Prompter) -> dict[str, str]:
    """By the job's key, a digest of each part of the prompt. The text may be private, and is not kept."""
    question = prompter.question
    parts = {
        "system": question.preamble.system,
        "examples": question.preamble.examples,
        "labels.nearest": job.labels.nearest if job.labels else 0,
        "prompt": [job.prompt, question.spec.prompt, job.messages],
        "chat": job.chat,
        "thinking": question.spec.thinking,
    }
    return {key: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:16] for key, part in parts.items()}


def other_than_tuned(job: Job, prompter: Prompter) -> Iterator[str]:
    model = prompter.question.model
    adapter = model.adapter if isinstance(model, LanguageModel) else None
    record = (read_json(adapter.folder / TUNING_RECORD) if adapter else None) or {}
    if isinstance(prompts := record.get("prompts"), dict) and (tuned := prompts.get(prompter.name or "")):
        changed = [f"`{key}`" for key, own in prompt_record(job, prompter).items() if tuned.get(key) != own]
        if changed:
            yield (
                f"The adapter was tuned with other {' and '.join(changed)}, and does best on the prompts "
                "that it learnt. "
                + ("Run it with no examples" if record.get("examples") is False else "Undo the change")
                + ", or tune again."
            )
