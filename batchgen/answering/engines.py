"""Starts an engine for a model. This is where torch is first imported."""

import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from batchgen.engine.request import Completion, Request, Totals
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.errors import JobError
from batchgen.job.spec import ModelSpec
from batchgen.model.language_model import LanguageModel, find_model

if TYPE_CHECKING:
    from batchgen.engine.models.interface import BuiltModel


class RequestEngine(Protocol):
    """What generation needs of an engine."""

    @property
    def kernels(self) -> str: ...

    @property
    def precision(self) -> str: ...

    @property
    def totals(self) -> Totals: ...

    @property
    def busy(self) -> bool: ...

    @property
    def hungry(self) -> bool: ...

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Completion]: ...

    def cancel(self) -> None: ...


EngineStarter = Callable[[LanguageModel, Precision, EngineSettings, Demand], RequestEngine]

# The last model's weights stay loaded, so that a notebook or a SQL session pays for them once.
_loaded: dict[tuple[object, ...], "BuiltModel"] = {}
_loading = threading.Lock()


def start_local_engine(
    model: LanguageModel, precision: Precision, settings: EngineSettings, demand: Demand
) -> RequestEngine:
    models = [model, *([_draft_model(model, settings.draft_model)] if settings.draft_model else [])]
    from batchgen.engine import loader

    with _loading:
        loader.use_threads(settings)
        keys = [
            (each.identity, precision, settings.device, settings.kernels, settings.tensor_parallel)
            for each in models
        ]
        for key in list(_loaded):
            if key not in keys or getattr(_loaded[key], "broken", False):
                del _loaded[key]
        for key, each in zip(keys, models, strict=True):
            if key not in _loaded:  # a draft model is small, and needs no shards
                own = settings if each is model else settings.model_copy(update={"tensor_parallel": 1})
                _loaded[key] = loader.load_model(each.source, own, precision)
        target, *draft = (_loaded[key] for key in keys)
        return loader.start_engine(target, settings, demand, *draft)


def _draft_model(model: LanguageModel, name: str) -> LanguageModel:
    try:
        draft = find_model(ModelSpec(name=name), Path.cwd())
    except JobError as error:
        raise JobError(f"`engine.speculate` is auto, always, off or a draft model, but {error}") from error
    own, other = (json.loads(each.tokenizer.definition)["model"]["vocab"] for each in (model, draft))
    if own != other or draft.config.vocab_size < min(len(own), model.config.vocab_size):
        raise JobError(f"`engine.speculate`: {name} has another vocabulary than {model.checkpoint.name}.")
    return draft
