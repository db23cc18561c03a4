"""Gathers the report's figures, and fills its page in. Every list is capped, so the size is too."""

import logging
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, islice
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup

from batchgen.errors import JobError
from batchgen.gold.fields import AnswerField
from batchgen.io.disk import replacing, writing
from batchgen.io.duck import Session, connect
from batchgen.io.remote import is_remote
from batchgen.job.locations import Locations
from batchgen.job.spec import Job
from batchgen.pipeline.answer_columns import STATUSES
from batchgen.pipeline.history import History
from batchgen.pipeline.workspace import Workspace, inspect_workspace
from batchgen.quality.gold import Gold, GoldOptions, NoGold, find_gold
from batchgen.quality.report import rows
from batchgen.quality.report.charts import Bar
from batchgen.quality.report.distributions import distributions
from batchgen.quality.report.effort import effort
from batchgen.quality.report.quotes import marked_quotes
from batchgen.quality.scoring import Evaluation, score
from batchgen.quality.spelling import Spelling
from batchgen.quality.tables import Column, Output, as_text
from batchgen.text.durations import show_duration
from batchgen.version import __version__

log = logging.getLogger(__name__)

MOST_FIELDS = 60
_CONFUSIONS = 8
_WARNINGS = 8
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Written:
    html: str
    bytes: int
    rows: int
    accuracy: float | None


def write_report(job: Job, path: Path | None = None, gold: GoldOptions | None = None) -> Written:
    """By default the page goes beside the output."""
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise JobError(f"--html: {path} should end in .html.")
    with inspect_workspace(job) as work, connect(work.state.scratch) as db:
        figures = _gather(db, Output(work), gold or GoldOptions())
        path = (path or _beside_output(work)).expanduser().absolute()
    page = _render(figures).encode()
    with writing(path), replacing(path) as temporary:
        temporary.write_bytes(page)
    evaluation = figures["evaluation"]
    return Written(str(path), len(page), figures["rows"], evaluation and evaluation.accuracy)


def _gather(db: Session, output: Output, options: GoldOptions) -> dict[str, Any]:
    work, fields, spec = output.work, output.fields, Locations.of(output.work.job).output
    gold, evaluation = _scores(db, output, options)
    error = Column(("_error" if "_error" in output.columns else "_status",), _shortened)
    spelled = [(field, Spelling.of(field)) for field in fields]
    count = output.copy_answers(db, "shown", spelled, more={"error": error})
    statuses = dict(db.run("SELECT status, count(*) FROM shown GROUP BY status"))
    spreads = chain.from_iterable(
        distributions(db, field.name, field.type, f"SELECT {_answer(n, field)} AS v FROM shown WHERE ok{n}")
        for n, field in enumerate(fields)
    )
    bins = rows.confidence_bins(db, output, gold.fields if gold else [])
    return {
        "job": work.job.name,
        "place": spec.path or f"{spec.table} in {spec.database}",
        "metadata": {"model": work.job.model.name, "limit": None, "written": "", "cascade": None}
        | output.metadata,
        "key": output.key,
        "rows": count,
        "statuses": [Bar(status, statuses.get(status, 0), status) for status in STATUSES],
        "effort": effort(History(work.state.store, work.tables.sink).runs_behind(output.metadata.get("run"))),
        "agreements": _agreements(output.metadata.get("cascade") or {}),
        "evaluation": evaluation,
        "confusions": evaluation and evaluation.commonest_confusions(_CONFUSIONS),
        "distributions": list(islice(spreads, MOST_FIELDS + 1)),
        "bins": bins,
        "quotes": marked_quotes(output),
        "doubts": rows.least_certain(db, output),
        "failures": rows.failures(db, output),
        "reasons": rows.reasons(db),
    }


def _agreements(cascade: dict[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """Each field's labels, the worst first, and then those that no tested row had."""
    found = [(name, *pair) for name, labels in cascade.get("labels", {}).items() for pair in labels.items()]
    return sorted(found, key=lambda each: each[2]["agreement"] if each[2]["rows"] else 2)


def _answer(number: int, field: AnswerField) -> str:
    """A CSV file gives empty text back as NULL."""
    is_never_null = field.reader.takes_empty_text and not field.nullable
    return f"coalesce(a{number}, '')" if is_never_null else f"a{number}"


def _scores(db: Session, output: Output, options: GoldOptions) -> tuple[Gold | None, Evaluation | None]:
    """Gold that the user pointed to must be usable. Any other is a bonus."""
    try:
        gold = find_gold(db, output, options)
        return gold, score(db, output, gold)
    except JobError as error:
        if options.file or options.columns or options.prefix != GoldOptions.prefix:
            raise
        if not isinstance(error, NoGold):
            log.warning("The report has no scores. %s", error)
        return None, None


def _shortened(errors: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(as_text(errors), 0, rows.LONGEST_CELL + 1)


def _beside_output(work: Workspace) -> Path:
    spec = Locations.of(work.job).output
    if spec.path is not None and is_remote(spec.path):
        return Path(f"{work.job.name}.report.html")
    place = work.job.base / Path(spec.path or spec.database or "").expanduser()
    stem = work.job.name if spec.path is None else place.name if spec.path.endswith("/") else place.stem
    return place.with_name(f"{stem}.report.html")


def _render(figures: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"count": _count, "percent": _percent, "clip": _clip, "duration": show_duration}
    folder = files(__package__)
    return environment.from_string((folder / "page.html").read_text("utf-8")).render(
        figures,
        style=Markup((folder / "page.css").read_text("utf-8")),
        version=__version__,
        most_fields=MOST_FIELDS,
        most_warnings=_WARNINGS,
        longest_cell=rows.LONGEST_CELL,
    )


def _count(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def _percent(share: float) -> str:
    """Never rounds a few to none, or nearly all to all."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if share % 1 else f"{share:.0%}"


def _clip(value: object, longest: int = _LONGEST_NAME) -> str:
    text = str(value)
    return text if len(text) <= longest else text[:longest] + "…"
