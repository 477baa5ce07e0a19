"""transformers' towers and projectors, built from each publisher's config and tensor names."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from eagle3_mla.model.storage import mistral


class Encoder(nn.Module, ABC):
    """A tower and its projector. Attention is PyTorch's fused kind, which keeps no matrix of scores."""

    # Patterns that turn a stored tensor's name into a parameter's, applied in order.
    renames: ClassVar[tuple[tuple[str, str], ...]]

    tower: Any
    projector: Any
    merge: int  # the side of the square of patches that makes one vector

    @abstractmethod
    def forward(self, pixels: Tensor) -> Tensor:
        """Return one image's vectors [count, hidden], from the tiles that its processor gives."""

    def converted(self, stored: str, tensor: Tensor) -> dict[str, Tensor]:
        """Return the parameters that a stored tensor holds, by name."""
        for pattern, replacement in self.renames:
            stored = re.sub(pattern, replacement, stored)
        return {stored: tensor}

    def activation_bytes(self, vectors: int, dtype: torch.dtype) -> int:
        """Return the most memory that one layer takes, for an image of that many vectors."""
        sizes = self.tower.config
        # The feed-forward block's three wide tensors, the stream's copies, and RoPE's in float32.
        per_patch = (
            3 * sizes.intermediate_size + 8 * sizes.hidden_size
        ) * dtype.itemsize + 24 * sizes.hidden_size
        return vectors * self.merge**2 * per_patch


class KimiEncoder(Encoder):
    renames = (
        (r"^(model\.)?vision_tower\.(encoder\.)?", "tower."),
        (r"^(model\.)?mm_projector\.", "projector."),
        (r"\.blocks\.", ".layers."),
        (r"\.(norm|fc)1\.", r".\g<1>2."),
        (r"\.(norm|fc)0\.", r".\g<1>1."),
        (r"\.wo\.", ".attn.proj."),
        (r"\.pos_emb\.weight", ".pos_emb.position_embeddings"),
        (r"\.proj\.0\.", ".in_proj."),
        (r"\.proj\.2\.", ".out_proj."),
    )
    # The publisher's key for each of transformers'.
    _KEYS: ClassVar[Mapping[str, str]] = {
        "patch_size": "patch_size",
        "merge_kernel_size": "merge_kernel_size",
        **{f"pos_emb_{axis}": f"init_pos_emb_{axis}" for axis in ("height", "width", "time")},
        **{key: f"vt_{key}" for key in ("hidden_size", "intermediate_size")},
        **{key: f"vt_{key}" for key in ("num_attention_heads", "num_hidden_layers")},
    }
    _ONLY: ClassVar[Mapping[str, str]] = {
        "mm_projector_type": "patchmerger",
        "merge_type": "sd2_tpool",
        "pos_emb_type": "divided_fixed",
        "pos_emb_interpolation_mode": "bicubic",
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        from transformers.models.kimi_k25 import modeling_kimi_k25 as kimi

        super().__init__()
        given = config["vision_config"]
        _require(given, self._ONLY)
        sizes = {key: given[theirs if theirs in given else key] for key, theirs in self._KEYS.items()}
        vision = kimi.Kimi_K25VisionConfig(**sizes, attn_implementation="sdpa")
        self.merge = max(vision.merge_kernel_size)
        self.tower = kimi.Kimi_K25VisionModel(vision)
        self.projector = kimi.Kimi_K25MultimodalProjection(
            SimpleNamespace(
                vision_config=vision,
                text_config=SimpleNamespace(hidden_size=config["text_config"]["hidden_size"]),
                projection_hidden_size=vision.hidden_size,
                projection_layer_norm_eps=given.get("projector_ln_eps", 1e-5),
            )
        )

    def forward(self, pixels: Tensor) -> Tensor:
        patch = self.tower.config.patch_size
        patches = pixels[0].unfold(1, patch, patch).unfold(2, patch, patch).permute(1, 2, 0, 3, 4)
        grid = torch.tensor([[1, *patches.shape[:2]]], device=pixels.device)
        return self.projector(self.tower(patches.flatten(0, 1), grid_thw=grid).pooler_output)[:, 0]

    def converted(self, stored: str, tensor: Tensor) -> dict[str, Tensor]:
        ((name, _),) = super().converted(stored, tensor).items()
        if ".wqkv." not in name:
            return {name: tensor}
        heads = self.tower.config.num_attention_heads
        queries, keys, values = tensor.chunk(3)
        parts = {"q": _in_halves(queries, heads), "k": _in_halves(keys, heads), "v": values}
        return {name.replace("wqkv", f"attn.{letter}_proj"): part for letter, part in parts.items()}


class MistralEncoder(Encoder):
    renames = (
        (r"^vision_encoder\.", "tower."),
        (r"^pre_mm_projector_norm\.", "projector.norm."),
        (r"^patch_merger\.", "projector.patch_merger."),
        (r"^vision_language_adapter\.w_in\.", "projector.linear_1."),
        (r"^vision_language_adapter\.w_out\.", "projector.linear_2."),
        (r"\.w([qkvo])\.", r".\1_proj."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )
    _KEYS = (
        *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
        *("image_size", "patch_size"),
    )

    def __init__(self, config: Mapping[str, Any]) -> None:
        from transformers import PixtralVisionConfig, PixtralVisionModel
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        super().__init__()
        given = {"mm_projector_id": "", "add_pre_mm_projector_layer_norm": False} | config["vision_config"]
        _require(given, {"mm_projector_id": "patch_merge", "add_pre_mm_projector_layer_norm": True})
        sizes = {key: given[key] for key in self._KEYS}
        vision = PixtralVisionConfig(
            **sizes, hidden_act="silu", rope_theta=given["rope_theta"], attn_implementation="sdpa"
        )
        self.merge = given["spatial_merge_size"]
        self.tower = PixtralVisionModel(vision)
        # Its mask only keeps several images apart, and would rule out flash attention.
        self.tower.transformer.register_forward_pre_hook(
            lambda _, inputs, named: (inputs, named | {"attention_mask": None}), with_kwargs=True
        )
        self.projector = Mistral3MultiModalProjector(
            SimpleNamespace(
                vision_config=vision,
                # The projector's norm has this epsilon in the engines, whatever the language model's is.
                text_config=SimpleNamespace(hidden_size=config["hidden_size"], rms_norm_eps=1e-5),
                spatial_merge_size=self.merge,
                vision_feature_layer=-1,
                multimodal_projector_bias=given.get("adapter_bias", True),
                projector_hidden_act="gelu",
            )
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector(self.tower(pixels).last_hidden_state[0], [pixels.shape[2:]])

    def converted(self, stored: str, tensor: Tensor) -> dict[str, Tensor]:
        if re.search(r"\.w[qk]\.weight$", stored):
            tensor = _in_halves(tensor, self.tower.config.num_attention_heads)
        return super().converted(stored, tensor)

    def activation_bytes(self, vectors: int, dtype: torch.dtype) -> int:
        unused_mask = (vectors * self.merge**2) ** 2 * dtype.itemsize
        return super().activation_bytes(vectors, dtype) + unused_mask


class Idefics3Encoder(Encoder):
    renames = ((r"^model\.vision_model\.", "tower."), (r"^model\.connector\.", "projector."))

    def __init__(self, config: Mapping[str, Any]) -> None:
        from transformers.models.idefics3 import modeling_idefics3 as idefics3

        super().__init__()
        vision = idefics3.Idefics3VisionConfig(**config["vision_config"], attn_implementation="sdpa")
        self.merge = config.get("scale_factor", 2)
        self.tower = idefics3.Idefics3VisionTransformer(vision)
        self.projector = idefics3.Idefics3Connector(
            SimpleNamespace(
                vision_config=vision,
                text_config=SimpleNamespace(hidden_size=config["text_config"]["hidden_size"]),
                scale_factor=self.merge,
            )
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector(self.tower(pixels).last_hidden_state).flatten(0, 1)


ENCODERS: Mapping[str, type[Encoder]] = {
    "kimi_k25": KimiEncoder,
    mistral.TYPE: MistralEncoder,
    "idefics3": Idefics3Encoder,
}


def _require(given: Mapping[str, Any], only: Mapping[str, Any]) -> None:
    for key, value in only.items():
        if given.get(key, value) != value:
            raise ValueError(f"its {key} is {given[key]!r}, and transformers has only {value!r}")


def _in_halves(rows: Tensor, heads: int) -> Tensor:
    """Reorder a query's or key's outputs: the publishers rotate adjacent pairs, transformers two halves."""
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
