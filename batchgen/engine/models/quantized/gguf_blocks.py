"""Brings the blocks of GGUF's Q4_0, Q4_1 and Q4_K to the packed layout. Each has groups of 32."""

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import Q4_K
from numpy.typing import NDArray

from batchgen.engine.kernels.packed import Packed, pack

_GROUP = 32


def packed_blocks(rows: NDArray[np.uint8], kind: GGMLQuantizationType) -> Packed:
    """A block has one or two float16 first, and its values last."""
    size, length = GGML_QUANT_SIZES[kind]
    blocks, run = rows.reshape(-1, length), _GROUP // 2
    scales, second = np.hsplit(blocks[:, :4].copy().view(np.float16), 2)
    scales = scales.astype(np.float32)
    if kind == GGMLQuantizationType.Q4_0:
        lows = -8 * scales
    elif kind == GGMLQuantizationType.Q4_1:
        lows = second.astype(np.float32)
    else:
        steps, depths = Q4_K.get_scale_min(blocks[:, 4 : -size // 2])
        scales, lows, run = scales * steps, -second.astype(np.float32) * depths, _GROUP
    # The low halves of a run of bytes are consecutive values, and its high halves are the next.
    runs = torch.from_numpy(blocks)[:, -size // 2 :].contiguous().view(-1, run)
    values = torch.cat([runs & 15, runs >> 4], dim=1).view(len(rows), -1)
    by_row = [torch.from_numpy(x).reshape(len(rows), -1) for x in (scales, lows)]
    return pack(values, by_row[0], by_row[1], _GROUP)
