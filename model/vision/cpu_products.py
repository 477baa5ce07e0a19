"""A tower's matrix products on a processor whose MKL is slow: through oneDNN, as the target's are."""

from typing import Any

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.linear import MKL_IS_SLOW, linear
from eagle3_mla.model.vision.encoders import Encoder

_ATTENTION = "eagle3_mla_cpu"
_QUERIES_AT_ONCE = 1024


def use_cpu_products(encoder: Encoder, dtype: torch.dtype) -> None:
    """Replace what would go to MKL: linear layers in float32, and the fused attention in bfloat16."""
    from transformers import AttentionInterface

    if MKL_IS_SLOW and dtype == torch.float32:
        for module in encoder.modules():
            if type(module) is nn.Linear:
                module.__class__ = _Linear
    elif MKL_IS_SLOW and dtype == torch.bfloat16:
        AttentionInterface.register(_ATTENTION, _attention)
        encoder.tower.set_attn_implementation(_ATTENTION)


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        product = linear(x, self.weight)
        return product if self.bias is None else product.add_(self.bias)


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Attend within each tile, one head at a time. Inputs are [tiles, heads, patches, width]."""
    assert attention_mask is None
    heads = [
        torch.cat([(block @ keys.T).softmax(-1) @ values for block in queries.split(_QUERIES_AT_ONCE)])
        for queries, keys, values in zip(*(x.flatten(0, 1) for x in (q * scaling, k, v)), strict=True)
    ]
    return torch.stack(heads).view(q.shape).transpose(1, 2), None
