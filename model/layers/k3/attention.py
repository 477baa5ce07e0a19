"""Kimi-K3's two kinds of attention. Neither uses RoPE: the order of tokens comes from the linear one."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.k3.delta_rule import Decay, delta_rule
from eagle3_mla.model.kernels.k3.gated_norm import gated_norm
from eagle3_mla.model.kernels.k3.short_convolution import short_convolution
from eagle3_mla.model.layers.attention_scope import PackedScope, Scope
from eagle3_mla.model.layers.k3.config import DeltaShape
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.mla import MLA, MLAShape
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.layers.rope import RopeConfig


class ShortConvolution(nn.Module):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))


class DeltaAttention(nn.Module):
    """Linear attention: each head has a matrix that maps keys to values, and every token corrects it."""

    def __init__(self, shape: DeltaShape, hidden: int, eps: float) -> None:
        super().__init__()
        self.shape = shape
        inner = shape.heads * shape.width
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, inner) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConvolution(inner, shape.taps) for _ in range(3))
        self.f_a_proj = Linear(hidden, shape.width)  # these two give the decay
        self.f_b_proj = Linear(shape.width, inner)
        self.A_log = nn.Parameter(torch.empty(shape.heads))
        self.dt_bias = nn.Parameter(torch.empty(inner))
        self.b_proj = Linear(hidden, shape.heads)  # how much of the correction is made
        self.g_proj = Linear(hidden, inner)
        self.o_norm = RMSNorm(shape.width, eps)
        self.o_proj = Linear(inner, hidden)

    def forward(self, x: Tensor, scope: PackedScope, cache: None = None) -> Tensor:
        (table,) = scope.with_prefix(self, x)
        parts = self.q_proj, self.k_proj, self.v_proj, lambda x: self.f_b_proj(self.f_a_proj(x)), self.b_proj
        projected = (project(table) for project in parts)
        if (
            prefixes := scope.skipped_prefixes
        ):  # the recurrence keeps no state at a branch, so it runs from the start
            reads = []
            for new, whole in prefixes.sequences(*projected):
                length = whole[0].shape[1]
                positions = torch.arange(length, device=x.device)
                reads.append(self._read(iter(whole), positions, [length])[new.start - new.stop :].clone())
            read = torch.cat(reads)
        else:
            read = self._read(projected, scope.positions, scope.lengths)
        gated = gated_norm(read, self.g_proj(x[0]).view_as(read), self.o_norm.weight, self.o_norm.eps)
        return self.o_proj(gated.flatten(1))[None]

    def _read(self, projected: Iterator[Tensor], positions: Tensor, lengths: Sequence[int]) -> Tensor:
        """Run the delta rule.

        `projected` gives the queries, keys, values, gates and rates of whole sequences.
        """
        by_head = self.shape.heads, self.shape.width
        queries, keys, values = (
            short_convolution(next(projected)[0], convolution.weight[:, 0], positions).unflatten(1, by_head)
            for convolution in (self.q_conv1d, self.k_conv1d, self.v_conv1d)
        )
        gates, rates = projected
        decay = Decay(self.A_log, self.dt_bias, self.shape.lowest_gate)
        return delta_rule(queries, keys, values, gates[0].unflatten(1, by_head), rates[0], decay, lengths)


class GatedMLA(MLA):
    """Kimi-K3's MLA.

    The part of a key that other models rotate is used as it is, and a gate multiplies the result.
    """

    def __init__(self, shape: MLAShape, hidden: int, eps: float) -> None:
        super().__init__(shape, hidden, hidden, RopeConfig(theta=0), eps)
        self.g_proj = Linear(hidden, shape.heads * shape.value_width)

    def forward(self, x: Tensor, scope: Scope, cache: Tensor | None = None) -> Tensor:
        assert isinstance(scope, PackedScope)
        latent, shared = self.kv_a_proj_with_mqa(x).split(
            [self.shape.kv_lora_rank, self.shape.rope_width], -1
        )
        keys, values = self.expand(
            *scope.with_prefix(self, torch.cat([self.kv_a_layernorm(latent), shared], -1))
        )
        attended = scope.attend(self._unrotated_queries(x, None), keys, values, self.scale)
        return self.o_proj(self.g_proj(x).sigmoid_().mul_(attended.flatten(-2)))
