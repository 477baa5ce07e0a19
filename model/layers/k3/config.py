"""The settings that Kimi-K3 has beyond those of DeepSeek's layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.k3.situ import Situ

_SWITCHES = ("mla_use_nope", "mla_use_output_gate", "latent_moe_use_norm", "use_full_rank_gate")
_LOWEST_GATE = -5.0  # the chunked kernels overflow below this
_FUSED_CHUNK = 64


@dataclass(frozen=True)
class DeltaShape:
    """The sizes of Kimi Delta Attention."""

    heads: int
    width: int  # of a head's keys, and of its values
    taps: int  # of the convolution over earlier tokens
    lowest_gate: float  # the least that the logarithm of a token's decay can be

    @property
    def products(self) -> int:
        """The multiplications that the chunked delta rule makes for one token."""
        return self.heads * self.width * (3 * self.width + 5 * _FUSED_CHUNK)


@dataclass(frozen=True)
class K3Config:
    delta: DeltaShape
    delta_layers: frozenset[int]  # the others have MLA
    block_layers: int  # the layers in one block of the attention residuals
    expert_latent: int  # the width in which the routed experts work
    activation: Situ

    def blocks_before(self, layer: int) -> int:
        """Return how many blocks are finished when `layer` is reached. The embedding is the first."""
        return -(-layer // self.block_layers)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "K3Config":
        linear = config["linear_attn_config"]
        if off := [key for key in _SWITCHES if not (config.get(key) or linear.get(key))]:
            raise UserError(f"its {off[0]} is off, and only Kimi-K3's own setting is implemented")
        if not _LOWEST_GATE <= (lowest := linear.get("gate_lower_bound") or 0) < 0:
            raise UserError(f"its gate_lower_bound is not from {_LOWEST_GATE:g} to below 0")
        if config.get("index_topk"):
            raise UserError("it has sparse attention, which Kimi-K3 does not")
        return cls(
            DeltaShape(
                int(linear["num_heads"]),
                int(linear["head_dim"]),
                int(linear["short_conv_kernel_size"]),
                lowest,
            ),
            frozenset(int(number) - 1 for number in linear["kda_layers"]),  # the config counts from 1
            int(config["attn_res_block_size"]),
            int(config["routed_expert_hidden_size"]),
            Situ(float(config["activation_situ_beta"]), float(config["activation_situ_linear_beta"])),
        )
