"""The way of the labels: split -> score -> train -> score -> publish."""

import gc
import hashlib
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from batchgen.errors import JobError, Unfinished, require_extra
from batchgen.job.spec import Job
from batchgen.model.language_model import LanguageModel, find_model, local
from batchgen.pipeline.answerers import check_answerer, on_this_machine
from batchgen.pipeline.workspace import Workspace, inspect_workspace
from batchgen.quality.scoring import Evaluation
from batchgen.questions.binding import advice
from batchgen.questions.fitting import Unfit
from batchgen.questions.tuned import prompt_record
from batchgen.summary import Summary
from batchgen.tools.tuning.folder import AdapterFolder
from batchgen.tools.tuning.held_out import score_held_out
from batchgen.tools.tuning.recipe import Recipe, TuningOptions
from batchgen.tools.tuning.result import Phase, Tuning
from batchgen.tools.tuning.sequences import LabelledPrompt, Unwritable, training_sequence
from batchgen.tools.tuning.split import Split, count_rows, split_labels

log = logging.getLogger(__name__)

# Raise this when the same labels and options would be trained on in another way.
TUNING_VERSION = 1
CHECKPOINT_SECONDS = 10.0
_NAMED_ROWS = 5
_OF_ONE_CALL = ("adapter", "new_steps", "loss", "training_seconds", "seconds_left", "phase")


@dataclass
class _Progress:
    """Time runs out only once a call has got somewhere, so that calls of any length finish in the end."""

    result: Tuning
    watch: Callable[[Tuning], None]
    max_time: float | None
    advanced: bool = False
    started: float = field(default_factory=time.monotonic)

    def enter(self, phase: Phase) -> None:
        self.result.phase = phase
        self.watch(self.result)

    @property
    def is_over(self) -> bool:
        return self.advanced and self.max_time is not None and time.monotonic() - self.started > self.max_time

    def report(self) -> None:
        """Call it wherever tuning can stop without losing work."""
        self.watch(self.result)
        if self.is_over:
            raise Unfinished(
                f"The time limit passed after {self.result.steps_done:,} of {self.result.steps:,} training "
                "steps. The work is saved: run again to go on."
            )

    def watch_run(self, summary: Summary) -> None:
        self.advanced |= summary.generated > 0
        if summary.phase == "generating" and summary.generated:
            self.report()
        else:
            self.watch(self.result)


def tune_job(
    job: Job,
    adapter: str | Path,
    options: TuningOptions,
    *,
    max_time: float | None = None,
    result: Tuning | None = None,
    watch: Callable[[Tuning], None] = lambda result: None,
) -> Tuning:
    """`result` is kept up to date, and so also describes a call that raised."""
    if "://" in str(adapter):
        raise JobError(f"The adapter is saved as a local or mounted folder, and {adapter} is not one.")
    result, path = result or Tuning(), Path(adapter).expanduser().resolve()
    progress, result.adapter = _Progress(result, watch, max_time), str(path)
    job = _untuned(job, path)
    tuned = job if options.examples else _without_examples(job)
    seed = job.seed if options.seed is None else options.seed
    with inspect_workspace(job) as work:
        progress.enter("reading")
        work.state.embedder.watch = lambda: watch(result)
        before = after = _splits(work, options, seed)
        if tuned is not job:
            others = {each.name: each for each in Workspace(tuned, work.state, work.tables).prompters}
            after = [each.asked_as(others[each.prompter.name]) for each in before]
        folder = AdapterFolder(path, _fingerprint(work, [*before, *after], options, seed))
        if earlier := folder.finished():
            vars(result).update((name, value) for name, value in earlier.items() if name in vars(result))
        else:
            folder.refuse_other_content()
            prompts, longest = _trainable(after, progress)
            recipe, model = Recipe.of(options, len(prompts), seed), local(work.state.model)
            result.held_out_rows = count_rows([each.held_out for each in after])
            result.epochs, result.steps = recipe.epochs, recipe.steps
            with folder.working():
                progress.enter("before")
                old = score_held_out(job, model, before, folder.state, progress.watch_run)
                if not folder.draft.exists():
                    _train(job, model, prompts, recipe, longest, folder, progress)
                result.steps_done = recipe.steps
                progress.enter("after")
                adapted = _with_adapter(job, model, folder.draft)
                _compare(result, old, score_held_out(tuned, adapted, after, folder.state, progress.watch_run))
                folder.publish(_record(tuned, after, options, result))
    progress.enter("done")
    if result.helped is False:
        log.warning("%s", _no_help(result))
    return result


def _untuned(job: Job, path: Path) -> Job:
    """The job without an adapter. Raises for what can be told before any label is read."""
    if job.split:
        raise job.error(("split",), "asks pieces, and labels are of whole rows. Tune with --set split=null.")
    if job.labels is None:
        raise job.error(("labels",), "is missing. Name the table of right answers to train on.")
    if job.model.server:
        raise job.error(("model", "server"), "a served model cannot be trained here. Name its files instead.")
    if job.model.long_context:
        raise job.error(("model", "long_context"), "cannot be tuned with. Remove it.")
    require_extra("learn", "peft")
    check_answerer(on_this_machine(job))
    if not (own := job.model.adapter):
        return job
    if (job.base / Path(own).expanduser()).resolve() != path:
        log.warning("The job's adapter, %s, is left out: the new one is to take its place.", own)
    return job.model_copy(update={"model": job.model.model_copy(update={"adapter": None})})


def _without_examples(job: Job) -> Job:
    labels = job.labels and job.labels.model_copy(update={"nearest": 0})
    return job.model_copy(update={"examples": (), "labels": labels})


def _with_adapter(job: Job, model: LanguageModel, folder: Path) -> LanguageModel:
    spec = job.model.model_copy(update={"adapter": str(folder), "revision": model.checkpoint.commit})
    return find_model(spec, job.base, today=model.today)


def _splits(work: Workspace, options: TuningOptions, seed: int) -> list[Split]:
    if local(work.state.model).config.quantization:
        problem = "a quantized checkpoint or GGUF file cannot be trained. Name its unquantized release."
        raise work.job.error(("model",), problem)
    if work.job.shows_pictures:
        raise work.job.error(("prompt",), "has `image()`, and only prompts of text can be tuned on.")
    job, prompters = work.job, work.prompters
    if any(each.question.compiled.constraint.thinking for each in prompters):
        raise job.error(("thinking",), "cannot be tuned, since labels hold no reasoning. Remove it.")
    for note in advice(job, prompters):
        log.warning("%s", note)
    with job.blame("labels"):
        return split_labels(prompters, options, seed)


def _fingerprint(work: Workspace, splits: Sequence[Split], options: TuningOptions, seed: int) -> str:
    """Of the rows' own prompts and not of their nearest examples, so that it needs no embeddings."""
    nearest = work.job.labels and work.job.labels.nearest
    settings = [TUNING_VERSION, options.model_dump(exclude={"limit", "seed"}), seed, nearest or 0]
    digest = hashlib.sha256(json.dumps([settings, nearest and work.state.embedder.identity]).encode())
    for split in splits:
        digest.update(split.prompter.question.fingerprint + len(split.training).to_bytes(8))
        for row in (*split.training, *split.held_out):
            prompt = split.prompter.prompt(row.cells)
            text = prompt.evidence if isinstance(prompt, Unfit) else prompt.keyed
            digest.update(json.dumps([text, row.label.text]).encode())
    return digest.hexdigest()[:32]


def _trainable(splits: Sequence[Split], progress: _Progress) -> tuple[list[LabelledPrompt], int]:
    """The prompts whose labels the model could write, and the most tokens that any has."""
    prompts, longest, used = [], 0, set()
    left_out: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for split in splits:
        for row, prompt in zip(split.training, split.prompts(), strict=True):
            progress.watch(progress.result)
            try:
                if isinstance(prompt, Unfit):
                    too_long = "the prompt is too long, and `on_overflow` is not truncate"
                    raise Unwritable(too_long if prompt.kind == "too long" else prompt.reason)
                longest = max(longest, len(training_sequence(prompt).tokens))
            except Unwritable as error:
                left_out[str(error)].append((row.number, row.place))
            else:
                prompts.append(prompt)
                used.add(row.number)
    notes = [
        f"{len(rows):,} of the labels cannot be trained on, since {reason}: see "
        f"{', '.join(place for _, place in sorted(rows)[:_NAMED_ROWS])}."
        for reason, rows in islice(left_out.items(), _NAMED_ROWS)
    ]
    if not prompts:
        raise JobError(" ".join(["Nothing is left to train on.", *notes]))
    for note in notes:
        log.warning("%s", note)
    progress.result.trained_rows = len(used)
    return prompts, longest


def _train(
    job: Job,
    model: LanguageModel,
    prompts: Sequence[LabelledPrompt],
    recipe: Recipe,
    longest: int,
    folder: AdapterFolder,
    progress: _Progress,
) -> None:
    """A signal may come in the middle of a step, and so leaves the last checkpoint as it is."""
    progress.enter("loading")
    from batchgen.tools.tuning.trainer import Trainer

    gc.collect()  # the engine's weights
    with job.blame("model"):
        trainer, result = Trainer(model, job.engine, recipe, longest), progress.result
    if folder.checkpoint.exists():
        trainer.load_checkpoint(folder.checkpoint)
    result.steps_done, started = trainer.steps_done, time.monotonic()
    due = started + CHECKPOINT_SECONDS
    progress.enter("training")
    for batch in islice(recipe.batches(), trainer.steps_done, None):
        loss = trainer.step([training_sequence(prompts[each]) for each in batch])
        now, progress.advanced = time.monotonic(), True
        result.steps_done, result.new_steps = trainer.steps_done, result.new_steps + 1
        mean = result.loss or 0.0
        result.loss, result.training_seconds = mean + (loss - mean) / min(result.new_steps, 20), now - started
        result.seconds_left = (result.steps - result.steps_done) * (now - started) / result.new_steps
        if progress.is_over or now > due:
            trainer.save_checkpoint(folder.checkpoint)
            due = now + max(CHECKPOINT_SECONDS, 50 * (time.monotonic() - now))  # saving takes a fiftieth
            progress.report()
        progress.watch(result)
    with folder.drafting() as draft:
        trainer.save_adapter(draft)
    del trainer
    gc.collect()


def _compare(result: Tuning, before: Sequence[Evaluation], after: Sequence[Evaluation]) -> None:
    if not (cells := sum(each.cells for each in after)):
        return
    result.before, result.after = (sum(each.correct for each in run) / cells for run in (before, after))
    result.baseline = sum(round(each.baseline * each.cells) for each in after) / cells
    result.helped = result.after > max(result.before, result.baseline)
    if len(after) == 1:
        result.f1_before, result.f1_after = before[0].f1, after[0].f1
    result.fields = {
        name: {"before": old.fields[name].accuracy, "after": score.accuracy}
        for old, new in zip(before, after, strict=True)
        for name, score in new.fields.items()
    }


def _no_help(result: Tuning) -> str:
    before, baseline = result.before or 0.0, result.baseline or 0.0
    other = f"{before:.3f} without it" if before >= baseline else f"{baseline:.3f} for the commonest label"
    return (
        f"Tuning did not help: the held-out accuracy is {result.after:.3f} with the adapter, against "
        f"{other}. Check that the labels can be told from the prompt, or try more labels, more epochs or a "
        "larger model."
    )


def _record(job: Job, splits: Sequence[Split], options: TuningOptions, result: Tuning) -> dict[str, object]:
    return {
        "examples": options.examples,
        "prompts": {each.prompter.name or "": prompt_record(job, each.prompter) for each in splits},
        "result": {name: value for name, value in result.as_dict().items() if name not in _OF_ONE_CALL},
    }
