"""`train.final_loss`."""

import pytest

from eagle3_mla.train.tracking.metrics_file import read_lines
from tests.fixtures.faults import stop_at


def losses_of(job):
    return [line["loss"] for line in read_lines(job.run().recipe.metrics_file) if "loss" in line]


def test_the_loss_changes_for_the_last_steps_and_a_resumed_run_ends_alike(job, unbroken):
    job = job.but("train.final_loss=e2e_tv", "train.final_share=0.34")
    late, plain = losses_of(job), losses_of(unbroken)
    assert len(late) == 6 and late[:4] == plain[:4] and late[4] != pytest.approx(plain[4], rel=0.01)
    stop_at(resumed := job.but(folder="resumed"), 5)
    assert resumed.run().head_bytes() == job.head_bytes()


def test_a_final_loss_for_all_steps_is_that_loss(job):
    late = job.but("train.final_loss=e2e_tv", "train.final_share=0.99", "train.pack_rows=7")
    whole = job.but("train.loss=e2e_tv", "train.pack_rows=7", folder="whole")
    assert late.run().head_bytes() == whole.run().head_bytes()
