"""The released path of `to_sglang`, which programs may import."""

from eagle3_mla.serving_eval.speculation.tree import SglangTree, Tree, to_sglang

__all__ = ["SglangTree", "Tree", "to_sglang"]
