"""The `target` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from eagle3_mla.recipe.section import ComputeType, Count, Section


class TargetSettings(Section):
    model: str
    """The target: a folder or a Hub name."""
    dtype: ComputeType = "auto"
    """What the target computes in. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    trust_remote_code: bool = False
    """Allow Python code shipped with the target, such as Kimi's tokenizer, to run."""
    index_topk_freq: Count | None = None
    """IndexCache, as it will be served: one layer in this many runs its indexer. Default: the config's."""
    index_topk_pattern: Annotated[str, Field(pattern="^F[FS]*$")] | None = None
    """IndexCache, a letter for each layer: `F` runs its indexer, `S` reuses the selection before it."""

    @model_validator(mode="after")
    def _check_index_cache(self) -> Self:
        if len(self.config_overrides) > 1:
            raise ValueError("takes index_topk_freq or index_topk_pattern, not both")
        return self

    @property
    def config_overrides(self) -> dict[str, int | str]:
        """What replaces keys of the target's config.json."""
        return self.model_dump(include={"index_topk_freq", "index_topk_pattern"}, exclude_none=True)
