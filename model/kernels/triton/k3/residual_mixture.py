"""The mixture of attention residuals by an online softmax, which reads each block once."""

import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import launch, row_tile


def residual_mixture(blocks: Tensor, running: Tensor, query: Tensor, eps: float) -> Tensor:
    """Return the mixture. Within a block, as in `running`, the tokens' rows follow each other."""
    out = running.new_empty(running.shape)
    tile = row_tile(running.shape[1])
    arguments = blocks, running, query, out, len(blocks), blocks.stride(0), len(running), eps
    launch(_residual_mixture, (triton.cdiv(len(running), tile["ROWS"]),), *arguments, **tile)
    return out


@triton.jit
def _score(x: tl.tensor, query: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return (tl.sum(x * query, 1) * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps))[:, None]


@triton.jit(do_not_specialize=["count", "rows"])
def _residual_mixture(
    BLOCKS: tl.tensor, RUNNING: tl.tensor, QUERY: tl.tensor, OUT: tl.tensor, count: tl.tensor,
    block_stride: tl.tensor, rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    place = row * WIDTH + column
    query = tl.load(QUERY + column, column < WIDTH, 0.0)
    total = tl.load(RUNNING + place, inside, 0.0).to(tl.float32)
    highest = _score(total, query, eps, WIDTH)
    weights = tl.full([ROWS, 1], 1.0, tl.float32)
    for _ in range(count):
        x = tl.load(BLOCKS + place, inside, 0.0).to(tl.float32)
        score = _score(x, query, eps, WIDTH)
        new_top = tl.maximum(highest, score)
        kept = tl.exp(highest - new_top)
        weight = tl.exp(score - new_top)
        total = total * kept + x * weight
        weights = weights * kept + weight
        highest = new_top
        BLOCKS += block_stride
    tl.store(OUT + place, (total / weights).to(OUT.dtype.element_ty), inside)
