"""The kinds of head, and building one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.eagle import EagleHead
from eagle3_mla.model.heads.eagle3 import Eagle3DeepseekV2ForCausalLM
from eagle3_mla.model.heads.mtp import MtpHead

_CLASSES = {"eagle3": Eagle3DeepseekV2ForCausalLM, "eagle": EagleHead, "mtp": MtpHead}


def build_head(config: HeadConfig, embedding: Tensor, vocabulary: Tensor | None = None) -> Head:
    return _CLASSES[config.kind](config, embedding, vocabulary)


EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"


def stored_shapes(config: HeadConfig) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        head = build_head(config, torch.empty(0))
    return {name: tuple(weight.shape) for name, weight in head.state_dict().items()}


def assemble(
    config: HeadConfig, weights: Mapping[str, Tensor], embedding: Tensor, vocabulary: Tensor
) -> Head:
    """A head made of these very tensors."""
    with torch.device("meta"):
        head = build_head(config, embedding, vocabulary)
    head.load_state_dict(weights, assign=True)
    return head
