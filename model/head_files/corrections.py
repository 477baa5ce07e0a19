"""For a head that was trained otherwise than its config says: the same weights, read as they were meant."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.eagle3_config import unscaled
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig, aux_layers_exist, portable_scaling
from eagle3_mla.model.heads.kinds import assemble, kind_of
from eagle3_mla.model.layers.rope import RopeConfig, Yarn
from eagle3_mla.model.target.config import TargetConfig

YarnChoice = Literal["target", "unscaled", "off"]


@dataclass(frozen=True)
class Correction:
    """How the head was really trained. A field that is None stays as the config has it."""

    aux_layers: tuple[int, ...] | None = None
    rope_theta: float | None = None
    yarn: YarnChoice | None = None
    halves: bool | None = None  # RoPE paired i with i + width / 2; give it only where the config is wrong
    norm_output: bool | None = None

    def config(self, config: HeadConfig, target: TargetConfig) -> HeadConfig:
        layers = self.aux_layers or config.aux_layers
        scaling = config.rope.scaling
        ascending = list(layers) == sorted(layers)
        if len(layers) != len(config.aux_layers) or not ascending or not aux_layers_exist(layers, target):
            raise UserError(
                f"This head needs {len(config.aux_layers)} aux layers in ascending order, below "
                f"{target.layers}, not {list(layers)}."
            )
        if self.yarn == "unscaled":
            scaling = unscaled(scaling) if isinstance(scaling, Yarn) else None
        elif self.yarn:
            scaling = portable_scaling(target.rope.scaling) if self.yarn == "target" else None
        return replace(
            config,
            aux_layers=layers,
            rope=RopeConfig(self.rope_theta or config.rope.theta, scaling),
            norm_output=config.norm_output if self.norm_output is None else self.norm_output,
        )

    def apply(self, head: Head, target: TargetConfig) -> Head:
        """Return the corrected head. It shares every tensor that does not change with `head`."""
        if self == Correction():
            return head
        if not kind_of(head.config).takes_corrections:
            raise UserError(f"{self.options()[0]} does not repair {kind_of(head.config).a_head}.")
        if self.norm_output is not None and not kind_of(head.config).takes("norm_output"):
            raise UserError("--norm-output does not repair a block head, which is not fed its own output.")
        weights = head.state_dict() if self.halves is None else _reordered(head, self.halves)
        return assemble(self.config(head.config, target), weights, head.embedding, head.vocabulary)

    def options(self) -> list[str]:
        """Return the correction as options of `eagle3-mla export`."""
        options = ["--aux-layers", ",".join(map(str, self.aux_layers))] if self.aux_layers else []
        options += ["--rope-theta", f"{self.rope_theta:.12g}"] if self.rope_theta else []
        options += ["--yarn", self.yarn] if self.yarn else []
        for name, value in (("rope-halves", self.halves), ("norm-output", self.norm_output)):
            if value is not None:
                options.append(f"--{name}" if value else f"--no-{name}")
        return options


def _reordered(head: Head, halves: bool) -> dict[str, Tensor]:
    """Permute the rotary rows from Llama's pairing to DeepSeek's adjacent pairs, or back if not `halves`."""
    shape = head.config.attention
    weights = dict(head.state_dict())
    order = torch.arange(shape.rope_width).view((2, -1) if halves else (-1, 2)).T.flatten()

    def reorder(name: str, plain_width: int) -> None:
        rows = torch.cat([torch.arange(plain_width), plain_width + order])
        for key in (f"layers.{layer}.self_attn.{name}.weight" for layer in range(head.config.layers)):
            weights[key] = weights[key].unflatten(0, (-1, len(rows)))[:, rows].flatten(0, 1)

    reorder("q_proj" if shape.q_lora_rank is None else "q_b_proj", shape.nope_width)
    reorder("kv_a_proj_with_mqa", shape.kv_lora_rank)
    return weights
