from dataclasses import replace

import numpy as np
import pytest

from eagle3_mla.data.batches.image_inputs import ImageInputs, chosen_inputs
from eagle3_mla.errors import UserError
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.kinds import KINDS
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.serving_eval.engines.findings import ENGINES
from tests.fixtures.block_heads import random_block_head
from tests.fixtures.random_heads import random_head

BOTH = ImageInputs(7, ("placeholder", "vectors"))
IMAGES = np.random.default_rng(0).integers(-(2**31), 0, 400).tolist()


def draws(inputs, images=IMAGES, before=(1, 2), after=()):
    return np.array([inputs.takes_vectors(np.array([*before, first, *after], np.int32)) for first in images])


@pytest.mark.parametrize(
    ("kind", "setting", "expected"),
    [
        ("eagle3", "auto", ("placeholder", "vectors")),
        ("mtp", "auto", ("placeholder", "vectors")),
        ("eagle", "auto", ("vectors",)),
        ("eagle", "both", ("placeholder", "vectors")),
        ("eagle3", "placeholder", ("placeholder",)),
        ("dspark", "auto", ()),
        ("dflash2", "vectors", ()),
    ],
)
def test_by_default_a_head_gets_every_input_that_an_engine_gives_it(tiny_target, kind, setting, expected):
    assert chosen_inputs(replace(random_head(tiny_target()).config, kind=kind), setting) == expected
    assert set(KINDS[kind].image_inputs) <= set(ENGINES)


def test_the_draw_is_fair_and_new_for_each_image_step_and_seed():
    first, *others = (draws(BOTH.at_step(seed, step)) for seed, step in [(0, 0), (0, 1), (1, 0)])
    assert first.mean() == pytest.approx(0.5, abs=0.08)
    for other in others:
        assert (first == other).mean() == pytest.approx(0.5, abs=0.08)


def test_only_the_first_image_decides_the_draw():
    images = [*IMAGES[:40], -(2**31)]
    assert draws(BOTH, images).tolist() == draws(BOTH, images, (9, 9, 9), (-5, 3, -77)).tolist()


def test_a_block_head_refuses_the_setting(tiny_target):
    method = method_of(random_block_head(tiny_target()).config)
    with pytest.raises(UserError, match=r"train.image_input does not apply to a dspark head"):
        method.check_settings(TrainSettings(image_input="vectors"))
