"""Opening a run's feature provider, with the back end and the windows that `plan` gives for this machine."""

from functools import partial

from eagle3_mla.console import say
from eagle3_mla.data.batches.windows import RunSteps
from eagle3_mla.data.capture.backends.choice import open_backend, start_backend
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.providers.choice import provider_type
from eagle3_mla.data.providers.provider import FeatureProvider, Peers
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.machine import USABLE, Machine
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.plan.data_size import ExpectedData
from eagle3_mla.train.plan.hardware import Hardware
from eagle3_mla.train.plan.needs import Plan


def open_provider(
    recipe: Recipe,
    target: ModelWeights,
    head: HeadConfig,
    tokens: TokenStore,
    store: FeatureStore,
    peers: Peers,
    earlier_window: int | None = None,
) -> tuple[FeatureProvider, int | None]:
    """Return the provider, and the tokens of its windows if those stay in host memory. Every rank calls this.

    `earlier_window` is what this returned at the launch that is resumed.
    """
    anchor_every = method_of(head).anchor_stride(recipe.train)
    if provider_type(recipe.capture, streams=False).traits.captures_ahead:
        job = Job(recipe, target, store.settings, peers.device, tokens.has_images)
        longest = int(max(split.lengths.max(initial=0) for split in tokens.splits.values()))
        for_repairs = partial(open_backend, job, longest, tokens=longest)
        steps = RunSteps(recipe, tokens["train"], anchor_every)
        return FeatureProvider(job, tokens, store, steps, peers, for_repairs), None

    plan = _plan(recipe, target, ExpectedData.counted(tokens, ""), peers, earlier_window)
    job = Job(plan.resolved_recipe, target, store.settings, peers.device, tokens.has_images)
    steps = plan.run_steps(anchor_every)
    steps.require_capacity()
    start = partial(start_backend, job, plan.capture, plan.hardware.machine.host)
    provider = plan.provider_type(job, tokens, store, steps, peers, start)
    if not plan.traits.holds_windows:
        return provider, None
    if recipe.capture.windows_shape_batches and not (earlier_window or recipe.capture.window_tokens):
        say(f"To repeat this run's batches elsewhere, set capture.window_tokens={plan.window_tokens}.")
    return provider, plan.window_tokens


def _plan(
    recipe: Recipe, target: ModelWeights, data: ExpectedData, peers: Peers, earlier_window: int | None
) -> Plan:
    """Plan for the least memory that any rank has, so that all come to the same windows."""
    peers.gather(None)  # no rank is still freeing the memory of the capture stage
    machines = peers.gather(Machine.here(peers.device))
    gpu = None if machines[0].gpu is None else min(each.gpu for each in machines)
    node_ranks = max(peers.gather(Launch.from_environment().local_ranks))
    machine = Machine(gpu, min(each.host for each in machines), node_ranks)
    hardware = Hardware.of_run(machine, peers.count)
    asked = recipe.capture.window_tokens
    if earlier_window and recipe.capture.windows_shape_batches:
        asked = earlier_window
    plan = Plan(recipe, target, data, hardware, asked or earlier_window)
    if not plan.traits.holds_windows or plan.window_fits:
        return plan
    if asked is None:
        plan = Plan(recipe, target, data, hardware)
        asked = plan.window_tokens
    # Free memory differs a little between launches, and the share that a plan leaves unused covers that.
    with_margin = Hardware.of_run(Machine(gpu, machine.host / USABLE**0.5, node_ranks), peers.count)
    for candidate in (plan, Plan(recipe, target, data, with_margin, asked)):
        if candidate.window_fits:
            return candidate
    if asked == earlier_window and recipe.capture.windows_shape_batches:
        advice = "They shape this run's batches, so resume it with as much host memory as it began with."
    else:
        advice = "Lower capture.window_tokens or train.batch_labels, or set capture.mode=rolling."
    raise UserError(
        f"Windows of {asked:,} tokens do not fit in this machine's memory. {advice} "
        "`eagle3-mla plan` shows what would fit."
    )
