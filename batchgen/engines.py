"""Starts an engine for a model. This is where torch is first imported."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from batchgen.engine.request import Completion, Request, Totals
from batchgen.engine.settings import Demand, EngineSettings, Precision
from batchgen.language_model import LanguageModel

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
_loaded: dict[tuple[str, str, str], "BuiltModel"] = {}
_loading = threading.Lock()


def start_local_engine(
    model: LanguageModel, precision: Precision, settings: EngineSettings, demand: Demand
) -> RequestEngine:
    from batchgen.engine import loader

    with _loading:
        loader.use_threads(settings)
        key = (model.identity, precision, settings.kernels)
        if key not in _loaded:
            _loaded.clear()
            _loaded[key] = loader.load_model(model.source, settings, precision)
        return loader.start_engine(_loaded[key], settings, demand)
