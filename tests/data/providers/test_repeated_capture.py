"""The price of the samples that several ranks capture, against the steps that training really draws."""

import numpy as np
import pytest

from benchmarks.real_configs import offline_recipe
from eagle3_mla.cli.pipeline.plan import plan
from eagle3_mla.data.batches.long_contexts import LongContexts
from eagle3_mla.data.batches.packing import in_sharing_order
from eagle3_mla.data.batches.schedule import Schedule, split_among_ranks
from eagle3_mla.data.providers.repeated_capture import repeated_share
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.train.plan.data_size import ExpectedData
from tests.fixtures.agent_traffic import stored_tokens

pytestmark = pytest.mark.integration

SERVER = ("capture.backend=vllm", "capture.url=http://127.0.0.1:1")


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Return a store of chats with about 1,000 tokens each, 70% of which are replies."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(6.7, 0.6, 600).astype(int) + 20
    samples = [
        Sample(random.integers(30000, size=n, dtype=np.int32), np.arange(n) > 0.3 * n) for n in lengths
    ]
    return stored_tokens(tmp_path_factory.mktemp("chats"), samples)


def captured_tokens(schedule, ranks, long_contexts):
    samples = schedule.samples
    conversations = np.arange(len(samples))
    draws = LongContexts(long_contexts, limit=163840, seed=0)
    total = 0
    for step in range(schedule.steps_per_epoch):
        spans = schedule.spans(step)
        stretch = draws.draw(step, {span.sample: samples[span.sample] for span in spans}, conversations)
        for part in split_among_ranks(in_sharing_order(spans, samples), ranks):
            total += samples.lengths[stretch.with_donors([span.sample for span in part])].sum()
    return total


@pytest.mark.parametrize(
    ("batch_labels", "ranks", "long_contexts"),
    [
        (16384, 1, 0.125),
        (16384, 8, 0),
        (16384, 8, 0.125),
        (16384, 8, 0.5),
        (65536, 16, 0.125),
        (4096, 8, 0.125),
    ],
)
def test_the_estimate_is_within_5_percent_of_what_the_ranks_capture(
    chats, batch_labels, ranks, long_contexts
):
    schedule = Schedule(chats["train"], batch_labels, seed=0)
    data = ExpectedData.counted(chats, "")
    step_tokens = data.train.tokens / schedule.steps_per_epoch
    share = repeated_share(data.traffic, data.mean_length, step_tokens, ranks, long_contexts)
    expected = captured_tokens(schedule, ranks, long_contexts)
    assert data.train.tokens * (1 + share) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("passes", "repeats"), [(1, True), (2, False)])
def test_plan_prices_the_repeats_only_without_windows(tmp_path, passes, repeats):
    settings = [*SERVER, f"capture.passes={passes}", "train.long_contexts=0", "capture.window_tokens=2000000"]
    recipe = offline_recipe("deepseek-v3", tmp_path, *settings)
    one, eight = (plan(recipe, hardware=name) for name in ("1xH100", "8xH100"))
    # A step has 16,384 labels, so 23.4 samples of 700 labels, and 8 ranks split 7 of them.
    assert 8 * eight.capture_hours / one.capture_hours == pytest.approx(1.3 if repeats else 1, abs=0.1)
    assert any("30% more tokens" in note for note in eight.notes) == repeats
