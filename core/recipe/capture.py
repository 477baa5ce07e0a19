"""The `capture` section."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from eagle3_mla.recipe.section import Count, Natural, Positive, Share
from eagle3_mla.recipe.server import ServerPoolSettings

BackendName = Literal["auto", "resident", "streamed", "transformers", "vllm", "sglang"]


class CaptureSettings(ServerPoolSettings):
    section = "capture"

    backend: BackendName = "auto"
    """What runs the target. `resident` holds all of it on one device. `streamed` holds a part of one layer at
    a time. `auto` takes the first of those that fits. `transformers` runs other architectures. `vllm` and
    `sglang` ask the server at `url`."""
    mode: Literal["stored", "rolling", "online"] = "stored"
    """When the training features are captured, and where they are kept. `stored` captures everything to disk
    before training. `rolling` captures one training window of steps to disk, trains on it and deletes it.
    `online` captures each step's samples into host memory, or a whole training window if the target is
    streamed or there are several `passes`. The held-out features are always stored."""
    disk_gb: Positive | None = None
    """`rolling`: gigabytes for the held-out features and one training window together."""
    window_tokens: Count | None = None
    """`online`: tokens in one training window, for all ranks together. Default: as many as memory holds at
    the run's first launch."""
    passes: Count = 1
    """`rolling` and `online`: passes over each training window before it is dropped. They multiply the steps
    of an epoch."""
    whole_conversations: bool = False
    """Put samples that share a prefix into the same training window, so that the prefix is captured once.
    Batches are then shuffled within a window, and differ from those of `stored`. It has no effect in a run
    without windows, or if no samples share a prefix."""
    dir: Path | None = None
    """The feature store, which runs may share: each captures only the samples that it lacks. Setting it
    shares regenerated answers too. Default: `features/` in `output_dir`."""
    aux_layers: tuple[Natural, ...] = ()
    """Layers to store besides those that this head reads. A store serves every head that reads some of its
    layers."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """The type in which hidden states are stored."""
    fp8_aux: bool = False
    """Store the aux states in FP8, with a scale for each token and layer. The final state keeps `dtype`."""
    batch_tokens: Count = 2048
    """Tokens in one forward pass of the target. A longer sample gets a pass to itself."""
    shard_tokens: Count = 32768
    """Tokens in one file of the store, not counting shared prefixes. An interrupted capture keeps every
    finished file."""
    stream_tokens: Count | None = None
    """`streamed`: tokens in one streaming window, for which the weights are read once. Default: as many as
    memory holds."""

    max_perplexity: Annotated[Positive, Field(ge=1)] | None = None
    """A capture is implausible if the target's perplexity on the supervised tokens is above this. The
    exception is text that is merely hard, which a built-in reference text shows. Default: 10, or no limit for
    a toy target."""
    min_agreement: Share = 0
    """A capture is implausible if a smaller share of the supervised tokens is the target's first choice. On
    answers that an engine gave greedily from the same weights, 0.93 is a much finer check than perplexity."""
    implausible: Literal["warn", "stop"] = "stop"
    """What to do about an implausible capture: `stop`, or `warn` and continue. After a warning, the head is
    marked as unfit to ship."""

    server_dir: Path | None = None
    """`vllm`: where the server writes states. It must have this path on both machines.
    Default: `incoming/` in the feature store."""

    @property
    def uses_server(self) -> bool:
        return self.backend in ("vllm", "sglang")

    @property
    def asks_for_windows(self) -> bool:
        """Whether the run has windows on any machine. `online` also has them if `auto` must stream."""
        if self.mode == "online":
            return self.backend == "streamed" or self.passes > 1
        return self.mode == "rolling"

    @property
    def keeps_conversations(self) -> bool:
        return self.asks_for_windows and self.whole_conversations

    @property
    def windows_shape_batches(self) -> bool:
        """Whether the size of the windows is part of what a run learns."""
        return self.passes > 1 or self.keeps_conversations

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.uses_server and not self.has_http_urls:
            raise ValueError(f"needs a url that starts with http:// or https:// for {self.backend}")
        if self.url and self.backend == "auto":
            raise ValueError("has a url, so it needs backend=vllm or backend=sglang")
        if self.mode == "rolling" and self.disk_gb is None:
            raise ValueError("needs disk_gb, the disk budget of mode=rolling")
        if self.passes > 1 and self.mode == "stored":
            raise ValueError("takes passes only with mode=rolling or mode=online; use train.epochs")
        return self
