import torch

from eagle3_mla.model.layers.rope import LongRope, Rope, RopeConfig


def test_longrope_takes_the_long_factors_only_past_the_original_length():
    rope = Rope(RopeConfig(10000.0, LongRope((1.0,), (4.0,), 8, 1.0)), 2, interleaved=True)
    rotation = rope(torch.ones(2, dtype=torch.long), torch.tensor([8, 9]))
    torch.testing.assert_close(rotation.cos[:, 0, 0], torch.tensor([1.0, 0.25]).cos())
