"""The settings that tell one target's architecture from another's.

Feature stores and checkpoints hold a digest of these keys and values, so both are a stored format: with
another key, every stored run would count as another target's. The fields of `TargetConfig` may change
freely. Rename one and only the right-hand side changes here. Give a new setting a key only where it differs
from its default.
"""

from typing import Any

from eagle3_mla.model.layers.experts import ExpertsConfig
from eagle3_mla.model.layers.grouped_attention import GroupedShape
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.rope import Llama3, LongRope, RopeConfig, Yarn
from eagle3_mla.model.storage.quantization import Fp4, ModuleFormats
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of


def identity(config: TargetConfig) -> dict[str, Any]:
    """Return the settings that identify the architecture.

    What a recipe may replace is left out, and recorded separately.
    FP4 and formats chosen for each module are written as unsupported, which they were for the first stores
    that servers filled from them. The digests of the weight files tell such releases apart.
    """
    index = config.index
    quantization = None if isinstance(config.quantization, Fp4 | ModuleFormats) else config.quantization
    return {
        "model_type": config.model_type,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "layers": config.layers,
        "rms_norm_eps": config.rms_norm_eps,
        "max_positions": config.max_positions,
        "tied_embeddings": config.tied_embeddings,
        "attention": _attention(config.attention),
        "rope": _rope(config.rope),
        "rope_interleaved": config.rope_interleaved,
        "experts": config.experts and _experts(config.experts),
        "index": index
        and {
            "heads": index.heads,
            "width": index.width,
            "top_k": index.top_k,
            "interleaved": index.interleaved,
        },
        "quantization": quantization and {"block": quantization.block},
        "unsupported": bool(config.unsupported) or quantization is not config.quantization,
        **family_of(config).identity(),
    }


def _attention(shape: MLAShape | GroupedShape) -> dict[str, Any]:
    if isinstance(shape, GroupedShape):
        return {"heads": shape.heads, "groups": shape.groups, "width": shape.width}
    return {
        "heads": shape.heads,
        "q_lora_rank": shape.q_lora_rank,
        "kv_lora_rank": shape.kv_lora_rank,
        "nope_width": shape.nope_width,
        "rope_width": shape.rope_width,
        "value_width": shape.value_width,
    }


def _rope(rope: RopeConfig) -> dict[str, Any]:
    query_scaling = rope.query_scaling
    return {
        "theta": rope.theta,
        "scaling": rope.scaling and _scaling(rope.scaling),
        "query_growth": query_scaling and {"beta": query_scaling.beta, "length": query_scaling.length},
    }


def _scaling(scaling: Yarn | Llama3 | LongRope) -> dict[str, Any]:
    if isinstance(scaling, Yarn):
        return {
            "factor": scaling.factor,
            "original_length": scaling.original_length,
            "beta_fast": scaling.beta_fast,
            "beta_slow": scaling.beta_slow,
            "mscale": scaling.mscale,
            "mscale_all_dim": scaling.mscale_all_dim,
            "attention_factor": scaling.attention_factor,
            "truncate": scaling.truncate,
        }
    if isinstance(scaling, Llama3):
        return {
            "factor": scaling.factor,
            "original_length": scaling.original_length,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "magnitude": scaling.magnitude,
        }
    return {
        "short_factor": scaling.short_factor,
        "long_factor": scaling.long_factor,
        "original_length": scaling.original_length,
        "magnitude": scaling.magnitude,
    }


def _experts(experts: ExpertsConfig) -> dict[str, Any]:
    return {
        "first_layer": experts.first_layer,
        "routed": experts.routed,
        "active": experts.active,
        "shared": experts.shared,
        "width": experts.width,
        "groups": experts.groups,
        "active_groups": experts.active_groups,
        "sigmoid": experts.sigmoid,
        "biased": experts.biased,
        "normalize": experts.normalize,
        "scale": experts.scale,
    }
