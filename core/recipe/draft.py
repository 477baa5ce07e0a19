"""The `draft` section."""

from typing import Literal

from eagle3_mla.recipe.section import Count, Natural, Section

KindName = Literal["eagle3", "eagle", "mtp"]
TARGETS_OWN = "mtp"  # given in place of a head's name, it means the MTP layer that the target ships


class DraftSettings(Section):
    kind: KindName = "eagle3"
    """`eagle3`; `eagle`, the EAGLE-1 style head of Mistral Large 3; or `mtp`, the target's own MTP layer.
    The last two read the target's final state and share its output head."""
    vocab_size: Count | Literal["auto", "full"] = "auto"
    """Tokens that the head can draft. `auto` is 32,000, or all of a smaller vocabulary."""
    aux_layers: tuple[Natural, ...] | None = None
    """Where the head reads the target. Id `s` is the stream entering layer `s`. Default: 2, N/2, N-3."""
    init_from: str | None = None
    """A head to fine-tune: a folder, a run's `output_dir` or a Hub name. It keeps its kind, shape, aux layers
    and vocabulary."""
    new_vocabulary: bool = False
    """With `init_from`: choose `vocab_size` tokens from this data. Tokens that stay keep their rows."""
    fc_norm: bool = True
    """Normalise each aux state before `fc` (EAGLE-3.1)."""
    norm_output: bool = True
    """Feed the next draft step the state after the final norm (EAGLE-3.1)."""
    output_head: Literal["frozen", "trained", "random"] = "frozen"
    """`frozen` and `trained` start from the target's output rows; `random` trains from noise."""
    layers: Count = 1
    """`eagle`: the layers of a new head."""
    experts: bool = False
    """`eagle`: give a new head routed experts of the target's sizes, in place of a dense block."""
    freeze_experts: bool = False
    """`eagle` and `mtp`: leave the routed experts as they are, in the compute type. The router learns."""
