"""What `plan` has to say about a prompt: labels that it hides, and sharing that its layout wastes."""

from collections.abc import Iterable, Iterator, Sequence

from batchgen.answering.answerer import Prompt
from batchgen.pipeline.workspace import Workspace
from batchgen.prompts.ordering import Part, Sharing
from batchgen.prompts.template import RowTemplate
from batchgen.questions.prompter import Prompter

_WORTH_REORDERING = 0.05  # of the tokens to compute
_WORTH_MOVING = 0.25  # more, since an instruction at the end may be there for the answers' sake
_LEAST_ENDING_TOKENS = 30


def hidden_labels(
    prompters: Sequence[Prompter], prompts: Iterable[Prompt], *, has_system: bool
) -> Iterator[str]:
    """A model that has not seen the labels starts a word of its own, and is forced into a label like it."""
    unchecked = {prompter.question: prompter for prompter in prompters if prompter.question.format.labels}
    for prompt in prompts:
        if not unchecked:
            return
        if (prompter := unchecked.pop(prompt.question, None)) is None:
            continue
        turns = [prompt.text, *(message["content"] for message in prompter.question.preamble.messages())]
        shown = " ".join(turns).casefold()
        if hidden := [label for label in prompter.question.format.labels if label.casefold() not in shown]:
            labels = _listed(hidden[:5]) + (f" and {len(hidden) - 5} more" if len(hidden) > 5 else "")
            default = has_system and prompter.question.preamble.chat
            yield (
                f"{_about(prompter.name)}The prompt never shows the label{'s' * (len(hidden) > 1)} {labels}, "
                "so the model cannot know what to choose from. List the labels in the prompt"
                f"{', or remove `system` to get the default one, which does' * default}."
            )


def wasted_sharing(work: Workspace, rows: int, prompts: int, unique_tokens: int) -> Iterator[str]:
    """`rows` are the input's, and `unique_tokens` what its distinct `prompts` cost as the job stands."""

    def count(texts: Sequence[str]) -> int:
        return sum(map(len, work.state.model.tokenizer.encode(texts)))

    for name, template in _leading_templates(work.prompters):
        if len(columns := template.printed) > 1 and not template.shows_pictures:
            sharing = Sharing(work.tables.source, [Part(column, (column,)) for column in columns], count)
            best = sharing.best()
            saved = round(sharing.saved(best) - sharing.saved(tuple(range(len(columns)))))
            if saved > _WORTH_REORDERING * unique_tokens * sharing.rows / max(rows, 1):
                amount = _amount(saved, unique_tokens if sharing.rows == rows else None, sharing.rows)
                yield _about(name) + _reorder(template, [columns[index] for index in best], amount)
        ending = count([template.ending]) if columns else 0
        if ending >= _LEAST_ENDING_TOKENS:
            saved = ending * (prompts // len(work.prompters) - 1)
            if saved > _WORTH_MOVING * unique_tokens:
                yield (
                    f"{_about(name)}The prompt ends with {ending:,} tokens of fixed text, which are computed "
                    "again for every row. Moving them before the first column, or into `system`, would save "
                    f"{_amount(saved, unique_tokens, rows)}."
                )


def _leading_templates(prompters: Sequence[Prompter]) -> list[tuple[str | None, RowTemplate]]:
    """Those in which a row's prompt first differs from the others."""
    if (shared := prompters[0].wording.shared) and shared.printed:
        return [(None, shared)]
    return [
        (prompter.name, prompter.wording.own)
        for prompter in prompters
        if prompter.wording.own and not prompter.wording.messages
    ]


def _reorder(template: RowTemplate, best: Sequence[str], amount: str) -> str:
    early, late = next((a, b) for a, b in zip(template.printed, best, strict=True) if a != b)
    if template.orders:
        remedy = "Put every column inside `fields`. Its order stays as on the first run until `run --fresh`."
    else:
        names = ", ".join(name if name.isidentifier() else f"row[{name!r}]" for name in best)
        remedy = f"Reorder them, or write {{{{ fields({names}) }}}}."
    return (
        f"The prompt puts `{early}` before `{late}`, which more rows share. "
        f"The order {_listed(best)} would save {amount}. {remedy}"
    )


def _amount(saved: int, whole: int | None, rows: int) -> str:
    tokens = f"about {int(float(f'{saved:.3g}')):,} tokens"
    if whole is None:
        return f"{tokens} in the first {rows:,} rows alone"
    return f"{tokens}, {min(saved / whole, 0.99):.0%} of those to compute"


def _about(name: str | None) -> str:
    return f"{name}: " if name else ""


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
