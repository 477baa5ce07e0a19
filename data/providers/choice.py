"""The one place that turns `capture.mode` into a provider and its windows."""

from eagle3_mla.data.batches.window_budget import DiskBudget, TokenBudget, WindowBudget
from eagle3_mla.data.batches.windows import RunSteps, WindowedSteps
from eagle3_mla.data.providers.online import OnlineStepProvider, OnlineWindowProvider
from eagle3_mla.data.providers.provider import FeatureProvider, ProviderTraits
from eagle3_mla.data.providers.rolling import RollingProvider
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.capture import CaptureSettings


def provider_type(settings: CaptureSettings, streams: bool) -> type[FeatureProvider]:
    """Return the kind of provider. With `capture.backend=auto`, the machine decides whether it `streams`."""
    if settings.mode == "online":
        return OnlineWindowProvider if streams or settings.asks_for_windows else OnlineStepProvider
    return RollingProvider if settings.mode == "rolling" else FeatureProvider


def steps_of(
    traits: ProviderTraits,
    recipe: Recipe,
    tokens: TokenStore,
    target: TargetConfig,
    aux_count: int,
    window_tokens: int,
    anchor_every: int = 1,
) -> RunSteps:
    """Return a run's steps. `window_tokens` counts only where windows stay in host memory."""
    if not traits.offloads_trainer:
        return RunSteps(recipe, tokens["train"], anchor_every)
    budget: WindowBudget = TokenBudget(window_tokens, target)
    if traits.uses_disk:
        budget = DiskBudget(recipe.capture, target, aux_count, tokens["held_out"])
    return WindowedSteps(recipe, tokens["train"], budget, anchor_every)
