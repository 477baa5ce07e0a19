"""The `target` and `capture` sections."""

from pathlib import Path
from typing import Literal

from eagle3_mla.recipe.section import ComputeType, Count, Section


class TargetSettings(Section):
    model: str
    """The target: a folder or a Hub name."""
    dtype: ComputeType = "auto"
    """What the target computes in. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    trust_remote_code: bool = False
    """Allow Python code shipped with the target, such as Kimi's tokenizer, to run."""


class CaptureSettings(Section):
    backend: Literal["auto", "resident"] = "auto"
    """What runs the target. `resident` holds all of it on one device."""
    dir: Path | None = None
    """The feature store, which runs may share. Default: `features/` in `output_dir`."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """What hidden states are stored in."""
    batch_tokens: Count = 2048
    """Tokens in one pass of the target. A longer sample goes alone."""
    shard_tokens: Count = 32768
    """Tokens in one file of the store: the most work that an interruption loses."""
