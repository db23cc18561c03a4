"""How many of a collection of JSON Schemas are accepted, and give a valid typed row with a real model.

python -m benchmarks.schemas schemas.jsonl

Each line of the file is {"id": ..., "schema": ..., "valid": [instances], "invalid": [instances]}.
"""

import argparse
import json
import sys
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import jsonschema
import pyarrow as pa

from batchgen.answering.answerer import Prompt, answer_all
from batchgen.answering.engines import PROCESS_ENGINES
from batchgen.engine.settings import Demand, EngineSettings
from batchgen.errors import JobError
from batchgen.grammar import AnswerFormat, load_format
from batchgen.grammar.decoding.matchers import byte_matcher
from batchgen.job.file import load_job
from batchgen.model.language_model import find_model
from batchgen.pipeline.answerers import open_answerer
from batchgen.questions.binding import bind, load_formats
from batchgen.questions.question import Question
from batchgen.summary import Summary
from benchmarks.models import SMOL, pinned

PROMPT = "Write a realistic example."
Entry = dict[str, Any]


def check_instances(entries: list[Entry]) -> Counter[str]:
    """Needs no model. Instances are first put in the grammar's key order and spacing."""
    counts: Counter[str] = Counter()
    for entry in entries:
        try:
            answers = load_format(schema=entry["schema"], base=Path())
        except JobError as error:
            counts[_note(entry, "refused", error)] += 1
            continue
        counts["accepted"] += 1
        for kind in ("valid", "invalid"):
            counts.update(f"{kind}: {_fate(answers, instance)}" for instance in entry.get(kind, ()))
    return counts


def _fate(answers: AnswerFormat, instance: object) -> str:
    objection = None
    try:
        text = answers.render_example(instance)
    except JobError as error:
        if "does not list" in str(error):
            return "has a key that the schema does not list"
        text, objection = json.dumps(instance, ensure_ascii=False), error
    matcher = byte_matcher(answers.lark)
    if not (matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()):
        return "stopped by the grammar" + " and the validator" * bool(objection)
    return "stopped by the validator alone" if objection else "can be written"


def generate_rows(entries: list[Entry], model_name: str, max_tokens: int | None) -> Counter[str]:
    """One row for each schema, as a job with the default system message would ask it, all in one batch."""
    counts: Counter[str] = Counter()
    asked: dict[Question, Entry] = {}
    for entry in entries:
        keys = {
            "model": pinned(model_name),
            "prompt": PROMPT,
            "schema": entry["schema"],
            "max_tokens": max_tokens,
        }
        try:
            job = load_job({key: value for key, value in keys.items() if value is not None})
            model = find_model(job.model, job.base)
            asked[bind(job, model, load_formats(job), pa.schema([]))[0].question] = entry
        except JobError as error:
            counts[_note(entry, "refused", error)] += 1
    if not asked:
        return counts
    demand = Demand(len(asked), model.config.context_length, 0)
    job, usage = job.model_copy(update={"engine": EngineSettings(kv_cache=2 << 30)}), Summary()
    with open_answerer(job, model, demand, usage, PROCESS_ENGINES) as answerer:
        prompts = (Prompt(number.to_bytes(16), question, PROMPT) for number, question in enumerate(asked))
        for done in chain.from_iterable(answer_all(answerer, prompts)):
            entry, answer = asked[done.prompt.question], done.answer
            if answer.text is None:
                counts[_note(entry, "error", answer.error)] += 1
            elif fault := _fault(entry["schema"], done.prompt.question.format, answer.text):
                counts[_note(entry, "invalid", fault)] += 1
            else:
                counts[answer.status] += 1
    return counts + Counter(retries=usage.retries, output_tokens=usage.output_tokens)


def _fault(schema: Any, answers: AnswerFormat, text: str) -> str | None:
    """By `jsonschema`, which batchgen itself does not use."""
    validator = jsonschema.validators.validator_for(schema)
    try:
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
        pa.Table.from_arrays(answers.to_columns([text]), schema=pa.schema(answers.fields)).validate(full=True)
    except (jsonschema.ValidationError, ValueError, pa.ArrowException) as error:
        return str(error).partition("\n")[0]
    return None


def _note(entry: Entry, outcome: str, reason: object) -> str:
    print(f"{entry.get('id')}: {outcome}: {reason}", file=sys.stderr)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--max-tokens", type=int, help="by default, each schema's own default budget")
    parser.add_argument("--no-model", action="store_true", help="only check the instances")
    arguments = parser.parse_args()
    with arguments.path.open(encoding="utf-8") as lines:
        entries = [json.loads(line) for line in lines if line.strip()]
    result = {"schemas": len(entries), "instances": dict(sorted(check_instances(entries).items()))}
    if not arguments.no_model:
        result["rows"] = generate_rows(entries, arguments.model, arguments.max_tokens)
    print(json.dumps(result, indent=2))
    sys.exit(
        1 if {"invalid", "invalid: can be written"} & {*result["instances"], *result.get("rows", ())} else 0
    )


if __name__ == "__main__":
    main()
