"""Shows a prompt's pictures to this machine's engine."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from batchgen.answering.answerer import Prompt
from batchgen.engine.pictures import FIRST_PICTURE_TOKEN, Pixels, PlacedPicture
from batchgen.engine.request import Request
from batchgen.errors import BadPicture
from batchgen.model.language_model import local
from batchgen.prompts.pictures import Picture
from batchgen.questions.question import Question
from batchgen.store.answers import StoredAnswer

if TYPE_CHECKING:
    from batchgen.engine.core import Engine


class _Placed(array):  # type: ignore[type-arg]
    """A prompt's tokens. They keep their meaning for as long as it refers to its pictures."""

    pictures: Sequence[PlacedPicture] = ()


def with_pictures(engine: "Engine", prompt: Prompt, request: Request) -> Request:
    if not (pictures := prompt.question.pictures(prompt.text)):
        return request
    # Sampling goes by the tokens, and which ids a picture gets depends on those that came before it.
    seed = hashlib.sha256(f"{request.sampling.seed} {[each.marker for each in pictures]}".encode()).digest()
    sampling = replace(request.sampling, seed=int.from_bytes(seed[:7]))
    return replace(request, prompt=placed(engine, prompt, request.prompt), sampling=sampling)


def placed(engine: "Engine", prompt: Prompt, tokens: Sequence[int]) -> Sequence[int]:
    """The tokens, with the ids that this engine has for the prompt's pictures."""
    question = prompt.question
    if not (pictures := question.pictures(prompt.text)):
        return tokens
    engine.keep_cache()
    model, table, forget = local(question.model), engine.cache.pictures, engine.scheduler.pool.forget
    own = [
        table.place((model.tiling.identity, each), partial(_pixels, question, each), forget)
        for each in pictures
    ]
    ids = (
        token
        for picture, each in zip(pictures, own, strict=True)
        for token in range(each.first_token, each.first_token + model.tiling.tokens(picture))
    )
    result = _Placed("I", (token if token < FIRST_PICTURE_TOKEN else next(ids) for token in tokens))
    result.pictures = own
    return result


def picture_problem(tokens: Sequence[int]) -> BadPicture | None:
    """For what `placed` gave, once the engine has computed it."""
    pictures = tokens.pictures if isinstance(tokens, _Placed) else ()
    return next((each.problem for each in pictures if each.problem), None)


def picture_failure(prompt: Prompt, request: Request) -> StoredAnswer | None:
    if problem := picture_problem(request.prompt):
        return StoredAnswer.failure(prompt.key, f"the picture {problem}", transient=problem.transient)
    return None


def _pixels(question: Question, picture: Picture) -> Pixels:
    return local(question.model).tiling.pixels(question.shelf.read(picture.digest), picture)
