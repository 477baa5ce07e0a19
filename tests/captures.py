"""Small recipes and token stores for the tests of capture."""

import numpy as np
import torch

from eagle3_mla.data.capture.stage import capture
from eagle3_mla.data.stores.tokens import SPLITS, Sample, TokenStore, write_tokens
from eagle3_mla.recipe import load_recipe

AUX = (2, 4, 5)
LENGTHS = (9, 70, 19, 33, 12, 41, 25, 8, 30, 17)  # one is longer than a batch, most than the tiny top-k
SMALL = {
    "data.path": "unused",
    "capture.dtype": "float32",
    "capture.batch_tokens": 60,
    "capture.shard_tokens": 80,
    "capture.max_perplexity": 1e9,  # random weights predict nothing
    "target.dtype": "float32",
}


def small_recipe(target, folder, settings=None):
    given = {"target.model": target, "output_dir": folder, **SMALL, **(settings or {})}
    return load_recipe("quickstart", [f"{key}={value}" for key, value in given.items()])


def random_tokens(folder, lengths=LENGTHS, seed=0, held_out=(14, 21)):
    rng = np.random.default_rng(seed)
    with write_tokens(folder / "tokens") as writer:
        for split, sizes in zip(SPLITS, (lengths, held_out), strict=True):
            for size in sizes:
                writer.add(split, Sample(rng.integers(255, size=size, dtype=np.int32), np.arange(size) >= 4))
    return TokenStore(folder / "tokens")


def capture_small(target, folder, settings=None, tokens=None, aux=AUX, overwrite=False):
    return capture(small_recipe(target, folder, settings), tokens or random_tokens(folder), aux, overwrite)


@torch.no_grad()
def assert_states_are_the_oracles(store, oracle, aux=AUX, tolerance=1e-4):
    """Each sample against transformers on that sample alone. The logits need the final norm exactly once."""
    for split in SPLITS:
        for index in range(len(store[split])):
            item = store[split][index]
            expected = oracle(torch.from_numpy(item.sample.tokens).long()[None], output_hidden_states=True)
            wanted = torch.cat([expected.hidden_states[layer][0] for layer in aux], -1)
            torch.testing.assert_close(item.aux, wanted, atol=tolerance, rtol=tolerance)
            logits = expected.logits[0, item.sample.label_positions]
            assert len(logits)
            torch.testing.assert_close(oracle.lm_head(item.final), logits, atol=tolerance, rtol=tolerance)


def assert_same_features(store, other, tolerance=0.0):
    for split in SPLITS:
        assert len(store[split]) == len(other[split]) > 0
        for index in range(len(store[split])):
            ours, theirs = store[split][index], other[split][index]
            assert ours.sample.tokens.tolist() == theirs.sample.tokens.tolist()
            torch.testing.assert_close(
                (ours.aux, ours.final), (theirs.aux, theirs.final), atol=tolerance, rtol=tolerance
            )
