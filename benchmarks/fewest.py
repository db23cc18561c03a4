"""The fewest tokens that a finished job needed, from its answers and not from the engine's count."""

from batchgen.answering.answerer import Prompt
from batchgen.answering.local import engine_request, tokenize
from batchgen.engine.sequence import Sequence
from batchgen.job.spec import Job
from batchgen.pipeline.workspace import open_workspace
from batchgen.tools.forecast import make_plan


def fewest_tokens(job: Job, rows: int | None) -> int:
    """Its prompts' trie, plus the output tokens that a later choice depends on."""
    total = make_plan(job, limit=rows).unique_prompt_tokens
    with open_workspace(job, limit=rows) as work, work.scheduled() as schedule:
        prompts = list(schedule.distinct())
        answers = work.state.store.lookup([prompt.key for prompt in prompts])
    for prompt, tokens in tokenize(prompts):
        total += _before_last_choice(prompt, tokens, (answers[prompt.key].text or "").encode())
    return total


def _before_last_choice(prompt: Prompt, tokens: list[int], answer: bytes) -> int:
    vocabulary = prompt.question.compiled.constraint.vocabulary
    sequence, needed = Sequence(engine_request(prompt, tokens)[0]), 0
    while not sequence.finished:
        needed = sequence.num_output
        rest = answer[len(vocabulary.decode(sequence.output)) :]
        splits = (vocabulary.encode(rest[:size])[0] for size in range(min(len(rest), 32), 0, -1))
        token = next((t for t in splits if sequence.choice.allows(t)), None)
        if token is None:
            break
        sequence.choose(token)
    return needed
