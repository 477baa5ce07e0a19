"""The `draft` section."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import Field

from eagle3_mla.recipe.section import Count, Natural, Section

BlockKindName = Literal["dspark", "dflash2"]
KindName = Literal["eagle3", "eagle", "mtp", BlockKindName]
EngineName = Literal["vllm", "sglang", "tensorrt-llm"]
LayerType = Literal["sliding_attention", "full_attention"]
TARGETS_OWN = "mtp"  # given in place of a head's name, it means the MTP layer that the target ships

_BLOCK_KINDS: tuple[KindName, ...] = get_args(BlockKindName)
# The recipe keys that only some kinds of head take, and those kinds.
KINDS_TAKING: Mapping[str, tuple[KindName, ...]] = {
    "draft.aux_layers": ("eagle3", *_BLOCK_KINDS),
    "draft.new_vocabulary": ("eagle3",),
    "draft.fc_norm": ("eagle3",),
    "draft.norm_output": ("eagle3",),
    "draft.output_head": ("eagle3",),
    "draft.layers": ("eagle", *_BLOCK_KINDS),
    "draft.intermediate_size": _BLOCK_KINDS,
    "draft.block_drafts": _BLOCK_KINDS,
    "draft.token_rank": _BLOCK_KINDS,
    "draft.mask_token_id": _BLOCK_KINDS,
    "draft.sliding_window": _BLOCK_KINDS,
    "draft.layer_types": _BLOCK_KINDS,
    "draft.is_causal": _BLOCK_KINDS,
    "draft.experts": ("eagle",),
    "draft.freeze_experts": ("eagle", "mtp"),
    "train.ttt_steps": ("eagle3", "eagle", "mtp"),
    "train.anchor_every": _BLOCK_KINDS,
}


def applies_to_kind(key: str, value: Any, kind: KindName) -> bool:
    """Return whether a head of this kind can take the setting."""
    if key == "draft.vocab_size":  # only an EAGLE-3 head has an output head of its own to prune
        return kind in KINDS_TAKING["draft.output_head"] or value in ("auto", "full")
    return kind in KINDS_TAKING.get(key, (kind,))


def _default_layers(earlier_keys: dict[str, Any]) -> int:
    if earlier_keys.get("kind") not in _BLOCK_KINDS:
        return 1
    return len(earlier_keys.get("layer_types") or ()) or 5


class DraftSettings(Section):
    kind: KindName = "eagle3"
    """The kind of head: `eagle3`; the block heads `dspark` and `dflash2`; `eagle`, the EAGLE-1 style head of
    Mistral Large 3; or `mtp`, the target's own MTP layer. All but the first share the target's output
    head."""
    vocab_size: Count | Literal["auto", "full"] = "auto"
    """The number of tokens that an EAGLE-3 head can draft. `auto` is 32,000, or all of a smaller vocabulary,
    and `full` is the target's whole vocabulary. The other kinds always have the whole vocabulary."""
    aux_layers: tuple[Natural, ...] | None = None
    """The target's layers whose states the head reads. Id `s` is the residual stream entering layer `s`.
    Default for a target of N layers: 2, N/2 and N-3, and for a block head N/4 and 3N/4 too."""
    init_from: str | None = None
    """A head to fine-tune: a folder, a run's `output_dir` or a Hub name. It keeps its kind, shape, aux layers
    and vocabulary."""
    new_vocabulary: bool = False
    """When fine-tuning an EAGLE-3 head, choose `vocab_size` tokens from this data. Tokens that the head had
    before keep their rows of its output head."""
    fc_norm: bool = True
    """Normalise each aux state before `fc` (EAGLE-3.1)."""
    norm_output: bool = True
    """Feed the next draft step the state after the final norm (EAGLE-3.1)."""
    output_head: Literal["frozen", "trained", "random"] = "frozen"
    """EAGLE-3: `frozen` and `trained` start from the target's output rows, and `random` trains from noise. A
    fine-tuned head starts from its own rows."""
    sliding_window: Count | None = None
    """Block heads: a sliding layer attends to this many positions, its own included. Only SGLang serves
    such layers."""
    layer_types: tuple[LayerType, ...] | None = None
    """Block heads: `sliding_attention` or `full_attention` for each layer. Default: every layer slides if
    there is a `sliding_window`."""
    is_causal: bool = False
    """Block heads: a row of a block does not attend to the later ones. Only SGLang is known to serve such a
    head."""
    layers: Count = Field(default_factory=_default_layers)
    """The layers of a new head. Default: one for each of `layer_types`, or else 5 for a block head and 1 for
    `eagle`."""
    intermediate_size: Count | None = None
    """Block heads: the width inside the feed-forward blocks. Default: twice the hidden size."""
    block_drafts: Count | None = None
    """Block heads: the drafts of one block in training. Default: 7, or as many as `init_from` has."""
    token_rank: Count | None = None
    """Block heads: the rank of DSpark's Markov head or of DFlash2's selector. Default: 256, or about an
    eighth of a hidden size below 2,048."""
    mask_token_id: Natural | None = None
    """Block heads: the token in the rows after the anchor. Default: the highest id among the tokens
    that are rarest in the replies."""
    experts: bool = False
    """`eagle`: give a new head routed experts of the target's sizes, in place of a dense block."""
    freeze_experts: bool = False
    """`eagle` and `mtp`: do not train the routed experts, and hold them in the compute type. The router is
    still trained."""
