"""The `target` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from eagle3_mla.recipe.data import TemplateOption
from eagle3_mla.recipe.section import ComputeType, Count, Positive, Section
from eagle3_mla.revision import split_revision, with_revision

AuxState = Literal["mixture", "block_sum"]


class TargetSettings(Section):
    model: str
    """The target: a folder or a Hub name."""
    revision: Annotated[str, Field(pattern=r"^[\w./-]+$")] | None = None
    """A branch, tag or commit on the Hub. Default: `main`. A run resolves it to a commit at its first launch,
    and keeps using that commit."""
    dtype: ComputeType = "auto"
    """The type in which the target computes. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    trust_remote_code: bool = False
    """Allow Python code shipped with the target, such as Kimi's tokenizer, to run."""
    index_topk_freq: Count | None = None
    """IndexCache, as it will be served: one layer in this many runs its indexer. Default: the config's."""
    index_topk_pattern: Annotated[str, Field(pattern="^F[FS]*$")] | None = None
    """IndexCache, as a letter for each layer: `F` runs its indexer, and `S` reuses the previous selection."""
    latent_norm_eps: Positive | None = None
    """The epsilon of MLA's two latent norms. Default: the value with which the run's existing features were
    captured, or else the config's `rms_norm_eps`, as in the engines. transformers uses 1e-6."""
    aux_state: AuxState | None = None
    """Kimi-K3: what an aux state is. The default, `mixture`, is what a layer's attention reads, and every
    engine can give it. `block_sum` is the running sum inside a block of layers, which SGLang cannot give."""
    image_options: dict[str, TemplateOption] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The image processor's options as they will be served, with vLLM's `--mm-processor-kwargs`. SmolVLM
    takes `do_image_splitting` and `size`. vLLM passes none on to Kimi's and Mistral's processors."""

    @model_validator(mode="after")
    def _check_index_cache(self) -> Self:
        if len(self.config_overrides) > 1:
            raise ValueError("takes index_topk_freq or index_topk_pattern, not both")
        return self

    @model_validator(mode="after")
    def _check_revision(self) -> Self:
        if split_revision(self.model)[1]:
            raise ValueError("takes the name as model, and what follows the @ as revision")
        return self

    @property
    def asked(self) -> str:
        return with_revision(self.model, self.revision)

    @property
    def config_overrides(self) -> dict[str, int | str]:
        """What replaces keys of the target's config.json."""
        return self.model_dump(include={"index_topk_freq", "index_topk_pattern"}, exclude_none=True)
