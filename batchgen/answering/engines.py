"""Starts an engine for a model. This is where torch is first imported."""

import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.errors import JobError
from batchgen.job.sections import ModelSpec
from batchgen.model.language_model import LanguageModel, find_model

if TYPE_CHECKING:
    from batchgen.engine.core import Engine
    from batchgen.engine.models.interface import BuiltModel


EngineStarter = Callable[[LanguageModel, Precision, EngineSettings, Demand], "Engine"]


class Engines:
    """Starts engines, and owns the last one's weights, so that the next on that model starts at once."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[object, ...], BuiltModel] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Engines"], tuple[()]]:
        return Engines, ()  # a cluster's worker gets an empty one

    def __call__(
        self, model: LanguageModel, precision: Precision, settings: EngineSettings, demand: Demand
    ) -> "Engine":
        models = [model, *([_draft_model(model, settings.draft_model)] if settings.draft_model else [])]
        from batchgen.engine import loader

        with self._lock:
            loader.use_threads(settings)
            how = precision, settings.device, settings.kernels, settings.tensor_parallel
            keys = [(each.identity, each.stamps, *how) for each in models]
            self._loaded = {
                key: built
                for key, built in self._loaded.items()
                if key in keys and not getattr(built, "broken", False)
            }
            for key, each in zip(keys, models, strict=True):
                if key not in self._loaded:  # a draft model is small, and needs no shards
                    own = settings if each is model else settings.model_copy(update={"tensor_parallel": 1})
                    with each.unchanged():
                        built = loader.load_model(each.source, own, precision)
                    self._loaded[key] = built
            target, *draft = (self._loaded[key] for key in keys)
            return loader.start_engine(target, settings, demand, *draft)


# For callers that bring none of their own, so that a notebook or a SQL session loads its weights once.
PROCESS_ENGINES = Engines()


def _draft_model(model: LanguageModel, name: str) -> LanguageModel:
    try:
        draft = find_model(ModelSpec(name=name), Path.cwd())
    except JobError as error:
        raise JobError(f"`engine.speculate` is auto, always, off or a draft model, but {error}") from error
    own, other = (json.loads(each.tokenizer.definition)["model"]["vocab"] for each in (model, draft))
    if own != other or draft.config.vocab_size < min(len(own), model.config.vocab_size):
        raise JobError(f"`engine.speculate`: {name} has another vocabulary than {model.checkpoint.name}.")
    return draft
