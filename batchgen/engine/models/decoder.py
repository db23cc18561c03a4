"""The fused decoder, over a flat batch of tokens. Its config says which family it is.

`forward` never reads a tensor on the host, so that it can be captured in a CUDA graph. Only pictures do.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.batch import Batch
from batchgen.engine.kernels.chain import LayerChain, Link
from batchgen.engine.kernels.interface import Kernels, PagedAttention, Recurrence, dtype_name
from batchgen.engine.kernels.matrices import Matrix
from batchgen.engine.kernels.native import NativeAttention, NativeKernels
from batchgen.engine.models.config import DecoderConfig
from batchgen.engine.models.delta import DeltaMixer
from batchgen.engine.models.layers import Attention, LayerLoader
from batchgen.engine.models.rotary import rotation_table
from batchgen.engine.models.shard import WHOLE, Shard
from batchgen.engine.models.vision import PictureEmbeddings, VisionTower
from batchgen.engine.models.weights import Weights
from batchgen.engine.pages import PAGE_SIZE


@dataclass(frozen=True)
class DecoderCache:
    attention: dict[int, PagedAttention]  # by layer
    recurrences: dict[int, Recurrence]
    rotations: dict[str, Tensor]  # for each of the config's ropes, at every position that the pages can hold
    chain: LayerChain | None  # runs the first layers
    pictures: PictureEmbeddings | None = None


class Decoder:
    def __init__(
        self, config: DecoderConfig, weights: Weights, kernels: Kernels, shard: Shard = WHOLE
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.kernels_name = kernels.name
        self.precision = dtype_name(kernels.operands)
        loader = LayerLoader(config, weights, kernels, shard)
        self._embedding, self._head = loader.embedding_and_head()
        self._layers = [loader.layer(number) for number in range(config.num_layers)]
        self._final_norm = loader.norm("norm", config.hidden_size)
        self._rope_divisors = loader.rope_divisors()
        sees = config.vision if shard.size == 1 else None
        self._tower = VisionTower(sees, config.hidden_size, weights, kernels) if sees else None
        loader.refuse_leftovers()
        mixers = [(number, layer.mixer) for number, layer in enumerate(self._layers)]
        self._heads = {number: mixer.heads for number, mixer in mixers if isinstance(mixer, Attention)}
        self.attention_layers = list(self._heads.values())
        self._rules = {number: mixer.rule for number, mixer in mixers if isinstance(mixer, DeltaMixer)}
        self.cache_bytes_per_token = sum(
            x.cache_bytes_per_token(kernels.cached) for x in self._heads.values()
        )
        self.state_bytes = sum(rule.state_bytes for rule in self._rules.values())

    def new_cache(self, num_pages: int, num_states: int = 0, window_pages: int = 0) -> DecoderCache:
        positions, device = min(self.config.context_length, num_pages * PAGE_SIZE), self.kernels.device
        attention = {
            number: self.kernels.attention(
                heads, window_pages if heads.window and window_pages else num_pages
            )
            for number, heads in self._heads.items()
        }
        return DecoderCache(
            attention,
            {number: self.kernels.recurrence(rule, num_states) for number, rule in self._rules.items()},
            {
                name: rotation_table(rope, positions, self._rope_divisors).to(device)
                for name, rope in self.config.ropes.items()
            },
            self._chain(attention),
            PictureEmbeddings(self._tower) if self._tower else None,
        )

    def _chain(self, attention: dict[int, PagedAttention]) -> LayerChain | None:
        """Of the layers before the last, as far as they are made of native kernels and nothing else."""
        links = []
        for number, layer in enumerate(self._layers[:-1]):
            mixer, pages = layer.mixer, attention.get(number)
            if not isinstance(mixer, Attention) or mixer.gate or not isinstance(pages, NativeAttention):
                break
            matrices = [x for x in (mixer.qkv, mixer.out, layer.gate_up, layer.down) if isinstance(x, Matrix)]
            if len(matrices) < 4:
                break
            links.append(Link((layer.mixer_norm, layer.mlp_norm), tuple(matrices), pages, mixer.rope))
        if not links or not isinstance(self.kernels, NativeKernels):
            return None
        return LayerChain(self.kernels, links, self.config.norm_epsilon)

    def forward(self, batch: Batch, cache: DecoderCache) -> Tensor:
        config, kernels, epsilon = self.config, self.kernels, self.config.norm_epsilon
        batch = batch.to(kernels.device)
        rotations = {name: table[batch.positions] for name, table in cache.rotations.items()}
        queries = torch.arange(len(batch.tokens), dtype=torch.int32, device=kernels.device)
        if cache.pictures:
            x = cache.pictures.embed(batch.tokens, self._embedding, kernels.dtype)
        else:
            x = self._embedding[batch.tokens].to(kernels.dtype)  # [T, H]
        if config.embedding_scale != 1:
            x *= config.embedding_scale
        residual = torch.zeros_like(x, dtype=torch.float32)
        growth = self._query_growth(batch.positions)
        chain = cache.chain if growth is None else None
        if chain:
            chain(x, residual, rotations, batch, queries)
        for number, layer in list(enumerate(self._layers))[len(chain or ()) :]:
            mixer, normed = layer.mixer, kernels.add_rms_norm(x, residual, layer.mixer_norm, epsilon)
            if layer is self._layers[-1]:  # from tokens that choose nothing, only keys and values are needed
                queries, residual = batch.choosers, residual[batch.choosers]
            if isinstance(mixer, DeltaMixer):
                x = cache.recurrences[number](mixer.inputs(normed), batch.spans)[queries]
            else:
                rotation = rotations[mixer.rope] if mixer.rope else None
                qkv = mixer.qkv(normed)
                if growth is not None:
                    qkv[:, : mixer.heads.query * mixer.heads.dim] *= growth
                x = cache.attention[number](qkv, rotation, batch, queries)
                if mixer.gate:
                    x = kernels.gate(torch.cat([mixer.gate(normed[queries]), x], dim=1), "sigmoid")
            x = layer.gate_up(kernels.add_rms_norm(mixer.out(x), residual, layer.mlp_norm, epsilon))
            x = layer.down(x)
        return kernels.add_rms_norm(x, residual, self._final_norm, epsilon)  # [N, H]

    def _query_growth(self, positions: Tensor) -> Tensor | None:
        """What each query is multiplied by, [T, 1]. None where that is known to be 1 throughout."""
        if self.config.query_growth is None:
            return None
        length, gain = self.config.query_growth
        if positions.device.type == "cpu" and positions.max() < length:
            return None
        return 1 + gain * torch.log1p((positions // length).float())[:, None]

    def head(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        return self.logits(hidden, tokens).cpu()

    def logits(self, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        logits = self._head(hidden, None if tokens is None else tokens.to(hidden.device))
        if cap := self.config.logit_softcap:
            logits = torch.tanh(logits / cap) * cap
        return logits
