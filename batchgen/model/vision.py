"""How SmolVLM cuts a picture into tiles, and which tokens surround them."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from batchgen.engine.models.config import VisionConfig
from batchgen.engine.pictures import Pixels
from batchgen.errors import JobError
from batchgen.model.checkpoint import PICTURE_FILES, Checkpoint
from batchgen.prompts.pictures import Picture

_SETTINGS, _PROCESSOR = PICTURE_FILES
_DECISIVE = ("size", "resample", "do_image_splitting", "image_mean", "image_std", "rescale_factor")
_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_MOST_ROWS = 6  # and columns: the tokenizer names no more


class Tiling:
    def __init__(self, checkpoint: Checkpoint, config: VisionConfig) -> None:
        self._checkpoint, self._config = checkpoint, config

    @cached_property
    def identity(self) -> str:
        """What decides a picture's pixels. A model's own identity leaves these files out."""
        return json.dumps(self._settings, sort_keys=True)

    def around_tiles(self, picture: Picture) -> list[str]:
        """The text before, between and after them. The last tile is the whole picture."""
        _, rows, columns = self._processor.get_number_of_image_patches(
            picture.height, picture.width, self._options(picture)
        )
        places = [(row, column) for row in range(1, rows + 1) for column in range(1, columns + 1)]
        before = ["\n" * (row > column == 1) + f"{_AROUND}<row_{row}_col_{column}>" for row, column in places]
        return [*before, "\n\n" * bool(rows) + _AROUND + _WHOLE, _AROUND]

    def tokens(self, picture: Picture) -> int:
        """How many the tower gives for it."""
        return (len(self.around_tiles(picture)) - 1) * self._config.tile_tokens

    def pixels(self, data: bytes, picture: Picture) -> Pixels:
        """Raises BadPicture."""
        from batchgen.prompts.picture_files import decoded

        tiles = self._processor([[decoded(data, picture)]], do_pad=False, **self._options(picture))
        return np.asarray(tiles["pixel_values"][0], np.float32)

    def _options(self, picture: Picture) -> dict[str, Any]:
        """A longest edge is rounded up to whole tiles, as the picture would be stretched to them anyway."""
        edge = self._config.tile_edge
        longest = picture.size or self._processor.size["longest_edge"]
        return {"size": {"longest_edge": min(-(-longest // edge), _MOST_ROWS) * edge}}

    @cached_property
    def _settings(self) -> Mapping[str, Any]:
        checkpoint = self._checkpoint
        if not checkpoint.has(_SETTINGS):
            checkpoint.fetch(PICTURE_FILES)
        given = checkpoint.json(_PROCESSOR).get("image_processor") or checkpoint.json(_SETTINGS)
        if not given:
            raise JobError(f"{checkpoint.name} has no {_SETTINGS}. Save the model's processor beside it.")
        return {key: given[key] for key in _DECISIVE if key in given}

    @cached_property
    def _processor(self) -> Any:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        edge = {"longest_edge": self._config.tile_edge}
        return Idefics3ImageProcessorPil(**self._settings, max_image_size=edge)
