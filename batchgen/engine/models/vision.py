"""SmolVLM's vision tower, and the object that puts its output in place of a picture's token ids."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn import functional

from batchgen.engine.kernels.interface import Kernels, Linear
from batchgen.engine.kernels.native import NativeKernels
from batchgen.engine.kernels.reference import ReferenceKernels
from batchgen.engine.models.config import VisionConfig
from batchgen.engine.models.tensors import Rows
from batchgen.engine.models.weights import Weights
from batchgen.engine.pictures import FIRST_PICTURE_TOKEN, PictureTokens, Pixels, PlacedPicture
from batchgen.errors import BadPicture

# For a picture whose pages cannot be shared, because the text before it differs, or were given up.
KEPT_BYTES = 64 << 20

_Norm = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Layer:
    attention_norm: _Norm
    qkv: Linear
    out: Linear
    mlp_norm: _Norm
    up: Linear
    down: Linear


class VisionTower:
    """SigLIP and the projection after it. It takes one tile at a time, so no tile depends on another."""

    def __init__(self, config: VisionConfig, width: int, weights: Weights, kernels: Kernels) -> None:
        """`width` is the decoder's."""
        self.config, self._weights, self._kernels = config, weights, _unquantized(kernels)
        hidden, patch, name = config.hidden_size, config.patch_size, "vision_model.embeddings"
        convolution = weights.get(f"{name}.patch_embedding.weight", hidden, 3, patch, patch)
        bias = weights.get(f"{name}.patch_embedding.bias", hidden)
        self._patches = self._kernels.linear(convolution.flatten(1), bias)
        self._positions = self._floats(f"{name}.position_embedding.weight", config.side**2, hidden)
        self._layers = [self._layer(f"vision_model.encoder.layers.{n}") for n in range(config.num_layers)]
        self._final_norm = self._norm("vision_model.post_layernorm")
        projection = weights.get("connector.modality_projection.proj.weight", width, hidden * config.merge**2)
        self._projection = self._kernels.linear(projection, None)

    def __call__(self, tile: Tensor) -> Tensor:
        """From [3, edge, edge] to the embeddings of the tile's tokens."""
        config, kernels = self.config, self._kernels
        pixels = tile.to(kernels.device, kernels.dtype).permute(1, 2, 0)
        x = self._patches(_blocks(pixels, config.patch_size).permute(0, 3, 1, 2).flatten(1)) + self._positions
        for layer in self._layers:
            qkv = layer.qkv(self._normalised(x, layer.attention_norm))
            query, key, value = qkv.view(1, len(x), 3, config.num_heads, -1).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value)
            x += layer.out(attended[0].transpose(0, 1).flatten(1).contiguous())
            inner = layer.up(self._normalised(x, layer.mlp_norm))
            x += layer.down(functional.gelu(inner, approximate="tanh"))
        patches = self._normalised(x, self._final_norm).view(config.side, config.side, -1)
        return self._projection(_blocks(patches, config.merge).flatten(1))

    def _normalised(self, x: Tensor, norm: _Norm) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *norm, self.config.norm_epsilon).to(self._kernels.dtype)

    def _layer(self, name: str) -> _Layer:
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        return _Layer(
            self._norm(f"{name}.layer_norm1"),
            self._linear(hidden, hidden, *(f"{name}.self_attn.{each}_proj" for each in "qkv")),
            self._linear(hidden, hidden, f"{name}.self_attn.out_proj"),
            self._norm(f"{name}.layer_norm2"),
            self._linear(inner, hidden, f"{name}.mlp.fc1"),
            self._linear(hidden, inner, f"{name}.mlp.fc2"),
        )

    def _linear(self, outputs: int, inputs: int, *names: str) -> Linear:
        weight = torch.cat([self._weights.get(f"{name}.weight", outputs, inputs) for name in names])
        return self._kernels.linear(
            weight, torch.cat([self._weights.get(f"{n}.bias", outputs) for n in names])
        )

    def _norm(self, name: str) -> _Norm:
        width = self.config.hidden_size
        return self._floats(f"{name}.weight", width), self._floats(f"{name}.bias", width)

    def _floats(self, name: str, *shape: int) -> Tensor:
        return self._weights.get(name, *shape).to(self._kernels.device, torch.float32, copy=True)


class PictureEmbeddings(PictureTokens):
    """Runs the tower on a tile when a step first needs it, so a picture found in the cache costs nothing."""

    def __init__(self, tower: VisionTower) -> None:
        super().__init__()
        self._tower = tower
        self._tiles = LRUCache[tuple[Hashable, int], Tensor](KEPT_BYTES, lambda tile: tile.nbytes)
        self._open: tuple[Hashable, Pixels] | None = None  # a picture may take several steps

    def embed(self, tokens: Tensor, embedding: Rows, dtype: torch.dtype) -> Tensor:
        is_picture, size = tokens >= FIRST_PICTURE_TOKEN, self._tower.config.tile_tokens
        x = embedding[tokens.masked_fill(is_picture, 0)].to(dtype)
        rows: dict[tuple[PlacedPicture, int], list[tuple[int, int]]] = {}
        for row, token in zip(is_picture.nonzero()[:, 0].tolist(), tokens[is_picture].tolist(), strict=True):
            picture = self.find(token)
            tile, place = divmod(token - picture.first_token, size)
            rows.setdefault((picture, tile), []).append((row, place))
        for (picture, tile), pairs in rows.items():
            if (embedded := self._tile(picture, tile)) is not None:
                targets, places = map(list, zip(*pairs, strict=True))
                x[targets] = embedded[places]
        return x

    def _tile(self, picture: PlacedPicture, number: int) -> Tensor | None:
        if (known := self._tiles.get((picture.name, number))) is not None or picture.problem:
            return known
        if self._open is None or self._open[0] != picture.name:
            self._open = None
            try:
                self._open = picture.name, picture.pixels()
            except BadPicture as problem:  # its traceback would keep the picture in memory
                picture.problem = BadPicture(str(problem), transient=problem.transient)
                return None
        tile = self._tower(torch.from_numpy(self._open[1][number]))
        self._tiles[picture.name, number] = tile
        return tile


def _blocks(grid: Tensor, edge: int) -> Tensor:
    """[side, side, width] -> [blocks, edge, edge, width], row by row."""
    squares: Tensor = grid.unflatten(1, (-1, edge)).unflatten(0, (-1, edge))
    return squares.transpose(1, 2).flatten(0, 1).contiguous()


def _unquantized(kernels: Kernels) -> Kernels:
    """int8 needs to know which channels are large, and random tokens tell that only for the decoder."""
    if not kernels.quantized:
        return kernels
    if isinstance(kernels, NativeKernels):
        return NativeKernels(kernels.library.build, kernels.operands)
    return ReferenceKernels(kernels.dtype, kernels.device)
